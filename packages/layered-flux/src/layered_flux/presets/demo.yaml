about: The same designs as cpu, in about a minute
extends: cpu
train:
  run: {steps: 700, log_every: 25, eval_every: 250, save_every: 250}
  synth: {count: 1500}
  model: {layers: 2}
  optimizer: {lr: 8e-3, warmup: 20}
  eval: {designs: 24}
