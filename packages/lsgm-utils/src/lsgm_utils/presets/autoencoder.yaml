about: For train-prior only; a small NCSN++ on an outside autoencoder that shrinks images 8 times, such as sd-vae-ft-mse
train-prior:
  run: {steps: 2000, log_every: 50, eval_every: 500, save_every: 500}
  # Without flips or random crops, the autoencoder's encoder stays out of the training steps.
  data: {image_size: 64}
  batch_size: 32
  optimizer: {name: muon, lr: 4e-3, warmup: 50, betas: [0.9, 0.99], ema_half_life: 100}
  model: {backbone: ncsnpp, num_channels: 32, num_blocks: 1, channel_mult: [1, 2], dropout: 0.1, mixing_logit_init: -1}
  objective: {iw_sample_p: drop_sigma2t_iw}
  sampling: {solver: unipc}
  likelihood: {tol: 1e-3}
  # The autoencoder costs far more than the prior, so evaluations use few images, in small batches.
  eval: {images: 32, shown: 2, samples: 256, batch_size: 16}
