about: Wider networks and larger batches, for 100,000 simulations or more on one GPU
train:
  run: {steps: 400}
  batch_size: 1024
  data: {task: two_moons, simulations: 200000, chunk: 1000}
  model: {hidden: [256, 256, 256, 256], summary_width: 128, copula: {hidden: [256, 256, 256]}}
  optimizer: {lr: 3e-3, warmup: 300, ema_half_life: 350, patience: 60}
  eval: {simulations: 4000, draws: 1000}
