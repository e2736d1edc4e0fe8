about: The built-in splitter from scratch, as it was trained for the package, in CPU hours
train:
  run: {steps: 5000, log_every: 50, eval_every: 0, save_every: 250}
  synth: {style: poster, count: 100000}
  model: {codec: poster}
  poster: {pretrained: false, reuse: 6}
  data: {eval_fraction: 0.03}
  optimizer: {lr: 1.6e-3, weight_decay: 0.05, warmup: 40, cooldown: 0.7, clip: 2}
  eval: {designs: 24}
