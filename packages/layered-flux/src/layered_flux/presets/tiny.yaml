about: The pixel model in seconds, for tests
train:
  run: {steps: 40, log_every: 10, eval_every: 0, save_every: 20}
  synth: {count: 96}
  model: {size: 16, layers: 1, heads: 1, mlp_ratio: 1, pixel_dim: 8}
  data: {sort_window: 2, shuffle_colours: true}
  batch_size: 12
  # There is no cooldown, so a run that is extended equals one that was long from the start.
  optimizer: {lr: 8e-3, warmup: 5, cooldown: 0}
  eval: {test_designs: 16, designs: 4, shown: 2}
