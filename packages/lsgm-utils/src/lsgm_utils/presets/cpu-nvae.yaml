about: Binarised Fashion-MNIST on a small NVAE with two scales, and NCSN++ on the coarser one
train:
  run: {steps: 2000, log_every: 50, eval_every: 500, save_every: 500}
  data: {source: fashion-mnist, eval_fraction: 0.03, image_size: 28}
  batch_size: 32
  optimizer:
    {name: muon, lr: 8e-3, end_lr: 2e-4, warmup: 50, betas: [0.9, 0.99], spectral_penalty: 0.01, gain_penalty: 0.01}
  kl: {min_coeff: 0.1, ramp: 0.3}
  likelihood: {draws: 1}
  eval: &eval {images: 500, samples: 10000, batch_size: 100}
  model:
    backbone: nvae
    padding: 2
    nvae:
      arch_instance: res_bnswish
      num_channels_enc: 8
      num_channels_dec: 8
      channel_mult: [1, 2, 4, 8]
      num_preprocess_blocks: 2
      num_preprocess_cells: 1
      num_postprocess_cells: 1
      num_latent_scales: 2
      num_groups_per_scale: 1
      num_latent_per_group: 4
train-prior:
  run: {steps: 1200, log_every: 50, eval_every: 400, save_every: 400}
  batch_size: 32
  optimizer: {name: muon, lr: 6e-3, warmup: 50, betas: [0.9, 0.99]}
  vae_optimizer: {name: muon, lr: 1e-3, end_lr: 2e-5, warmup: 50, betas: [0.9, 0.99]}
  model: {backbone: ncsnpp, num_channels: 32, num_blocks: 1, channel_mult: [1], embedding_dim: 16, mixing_logit_init: -2}
  likelihood: {tol: 1e-3, draws: 1}
  eval: *eval
