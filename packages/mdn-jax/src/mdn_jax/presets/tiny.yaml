about: The real code in seconds, for tests; it never stops early
train:
  run: {steps: 60, log_every: 2, save_every: 3}
  batch_size: 48
  data: {task: two_moons, simulations: 400}
  model: {components: 3, hidden: [16, 16], summary_width: 8, copula: {components: 2, hidden: [16]}}
  # No decay, so that a run that is extended equals one that was long from the start.
  optimizer: {schedule: constant, warmup: 5, updates: 5, patience: 0, trial_steps: 4}
  eval: {simulations: 40, draws: 50}
