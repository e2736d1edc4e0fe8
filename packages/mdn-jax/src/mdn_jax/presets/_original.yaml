about: What the original's scripts share; a step is ten updates
train:
  model: {kind: copula, family: native, residual: false, copula: {loss: energy, draws: 50}}
  optimizer: {name: adamw, lr: 1e-3, schedule: constant, warmup: 0, weight_decay: 1e-4, ema_half_life: 0, updates: 10, patience: 0}
