about: Shapes on gradients at 32 pixels, from scratch, in under 15 minutes
train:
  run: {steps: 4000, log_every: 100, eval_every: 1000, save_every: 1000}
  synth: {count: 8000}
  model: {size: 32, layers: 3, heads: 2}
  data: {sort_window: 16, shuffle_colours: true}
  optimizer: {lr: 5e-3, weight_decay: 0.01}
  noise: {pure: 0.9}
