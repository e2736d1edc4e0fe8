about: The 2D side of the benchmark against Prologue; three minutes on one core
extends: cpu
train:
  run: {eval_every: 0, save_every: 0}
  phases: 2200:DO_L2:1
  model:
    encoder: {dim: 48}
    decoder: {dim: 48}
train-prior:
  run: {steps: 1400, eval_every: 0, save_every: 0}
  model: {layers: 2}
  eval: {samples: 5000, fit_images: 20000}
