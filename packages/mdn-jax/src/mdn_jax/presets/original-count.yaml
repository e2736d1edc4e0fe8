about: The original's experiment with a negative-binomial marginal, on 100 simulations
extends: _original
train:
  run: {steps: 120}
  batch_size: 100
  data: {task: count, simulations: 100}
  model: {hidden: [32, 32], components: 2, copula: {hidden: [32, 32], components: 2, share: 0.333}}
