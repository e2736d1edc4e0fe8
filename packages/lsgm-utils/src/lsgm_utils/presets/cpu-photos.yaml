about: Your own colour photos at their own scale, as a grid of latents; set data.source
train:
  run: {steps: 6000, log_every: 100, eval_every: 1000, save_every: 1000}
  data: {image_size: 32, channels: 3, crop: native, flip: true, eval_fraction: 0.1}
  batch_size: 16
  optimizer: &optimizer {name: muon, lr: 4e-3, end_lr: 1e-5, warmup: 50, betas: [0.9, 0.99]}
  kl: {max_coeff: 0.7, ramp: 0.3}
  model: {light: {channels: [32, 64], hidden: [64], latents: 8, convolutional: true}}
  eval: &eval {shown: 16, samples: 256, batch_size: 64}
train-prior:
  run: {steps: 2000, log_every: 100, eval_every: 500, save_every: 500}
  batch_size: 32
  optimizer: {<<: *optimizer, end_lr: 0, ema_half_life: 100}
  model: {backbone: ncsnpp, num_channels: 32, num_blocks: 1, channel_mult: [1, 1], mixing_logit_init: -1}
  objective: {vae: frozen, iw_sample_p: drop_sigma2t_iw}
  sampling: {solver: unipc}
  likelihood: {tol: 1e-3}
  eval: *eval
