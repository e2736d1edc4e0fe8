about: The original's experiment with Gaussian, Gamma and Beta marginals, for a GPU
extends: _original
train:
  run: {steps: 260}
  batch_size: 100000
  copula_batch_size: 50000
  data: {task: mixed, simulations: 100000, chunk: 1000}
  model: {hidden: [64, 64], components: 1, copula: {hidden: [32, 32], components: 2, share: 0.615}}
  optimizer: {lr: 5e-4, copula_lr: 1e-3}
