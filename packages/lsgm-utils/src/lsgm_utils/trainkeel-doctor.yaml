# What `trainkeel doctor` runs for this package.
framework: torch
requires: [accelerate, scipy, sklearn, torchdiffeq]
trainers:
  vae:
    command: train --preset tiny
    mid: train --preset gpu-small data.workers=0 batch_size=32
    mid_on_cpu: batch_size=2
  prior:
    command: train-prior --from {vae}
    compared: model.dropout=0
verbs:
  sample:
    command: sample {prior} --n 4 --out {out}/samples.npz run.device={device}
  reconstruct:
    command: reconstruct {vae} --n 4 --out {out}/images.npz run.device={device}
  encode:
    command: encode {vae} --source {sample}/samples.npz --out {out}/codes run.device={device}
  decode:
    command: decode {vae} --source {encode}/codes --out {out}/pictures run.device={device}
  inpaint:
    command: inpaint {prior} --mask bottom --n 2 --completions 1 --out {out}/filled.npz run.device={device}
  score:
    command: score {prior} --source {sample}/samples.npz --out {out}/scores.csv run.device={device}
  eval-vae:
    command: eval {vae} run.device={device}
  eval-prior:
    command: eval {prior} run.device={device}
  export:
    command: export {prior} --out {out}/model
  import:
    skip: it needs a checkpoint of the original project
