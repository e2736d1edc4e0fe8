about: The built-in splitter, fine-tuned on your own layered designs in about ten CPU minutes
train:
  run: {steps: 400, log_every: 20, eval_every: 200, save_every: 100}
  synth: {style: poster, count: 100000}
  model: {codec: poster}
  # Generated posters keep it from forgetting whatever your designs lack.
  poster: {generated: 0.3}
  optimizer: {lr: 3e-4, warmup: 20, cooldown: 0.7, clip: 2}
  eval: {designs: 12}
