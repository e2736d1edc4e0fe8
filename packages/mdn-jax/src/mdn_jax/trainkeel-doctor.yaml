# What `trainkeel doctor` runs for this package.
framework: jax
requires: [clevercsv, flax, optax, orbax, scipy, sklearn, threadpoolctl]
trainers:
  posterior:
    command: train --preset tiny
    mid: >-
      train --preset gpu-small data.simulations=10000 model.hidden=[512,512,512,512] model.residual=false
      optimizer.updates=10
    mid_on_cpu: optimizer.updates=2
    jitted: member.updaters.first.advance
verbs:
  simulate:
    command: simulate --preset tiny --workers 0 --out {out}/simulations data.simulations=4
  infer:
    command: infer {posterior} --observations input.csv --draws 100 --out {out}/draws.npz run.device={device}
    csv: "0.1,0.2\n-0.3,0.1\n"
  eval:
    command: eval {posterior} run.device={device}
  export:
    command: export {posterior} --out {out}/model
  import:
    skip: it needs a run of the original project
