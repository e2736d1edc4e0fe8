about: The original's experiment on gaussian_linear, for a GPU
extends: _original
train:
  run: {steps: 370}
  batch_size: 100000
  copula_batch_size: 50000
  data: {task: gaussian_linear, simulations: 100000, chunk: 1000}
  model: {hidden: [16], components: 1, constant_scales: true, copula: {hidden: [16], components: 1, share: 0.324}}
