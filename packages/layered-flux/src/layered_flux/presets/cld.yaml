about: CLD's fine-tune of FLUX.1-dev at 1024 pixels, per GPU; set the base paths and data.source
train:
  run: {steps: 50000, seed: 42, log_every: 10, eval_every: 2500, save_every: 500}
  model: {codec: vae, size: 1024}
  batch_size: 4
  accumulation: 4
  gradient_checkpointing: true
  optimizer: {name: prodigy, lr: 1, betas: [0.9, 0.999], weight_decay: 0.001, warmup: 0, cooldown: 0}
  noise: {levels: 28, pure: 0}
  sampling: {steps: 28}
  eval: {designs: 4, shown: 4}
