about: The built-in splitter, fine-tuned for a few seconds, for tests
train:
  run: {steps: 6, log_every: 2, eval_every: 0, save_every: 2}
  synth: {style: poster, size: 200, count: 64}
  model: {codec: poster}
  poster: {layers: 1, reuse: 2}
  batch_size: 2
  optimizer: {lr: 1e-4, warmup: 2, cooldown: 0, clip: 2}
  eval: {test_designs: 2, designs: 1, shown: 1}
