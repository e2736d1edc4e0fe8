about: The real code in seconds, for tests
train:
  run: {steps: 40, log_every: 10, eval_every: 0, save_every: 20}
  data: {image_size: 28}
  batch_size: 12
  # Nothing depends on run.steps, so that a run that is extended equals one that was long from the start.
  optimizer: {name: adamax, lr: 2e-2, schedule: constant, warmup: 5, spectral_penalty: 0.01, gain_penalty: 0.01}
  kl: {min_coeff: 0.7, max_coeff: 0.7}
  likelihood: {draws: 2}
  eval: &eval {images: 24, tol: 1e-2, shown: 4, test_images: 48, samples: 100, fit_images: 200}
  model:
    backbone: nvae
    nvae:
      arch_instance: res_bnswish2
      use_se: false
      num_channels_enc: 4
      num_channels_dec: 4
      channel_mult: [1, 1, 2]
      num_preprocess_blocks: 2
      num_preprocess_cells: 1
      num_postprocess_cells: 1
      num_cell_per_cond_enc: 0
      num_cell_per_cond_dec: 0
      num_groups_per_scale: 2
      num_latent_per_group: 1
train-prior:
  run: {steps: 40, log_every: 10, eval_every: 0, save_every: 20}
  batch_size: 12
  optimizer: {lr: 3e-3, schedule: constant, warmup: 5, ema_half_life: 10}
  vae_optimizer: {lr: 1e-3, schedule: constant, warmup: 5}
  model: {num_channels: 32, num_blocks: 1, embedding_dim: 8, embedding_scale: 10, dropout: 0.1}
  sampling: {tol: 1e-2}
  likelihood: {tol: 1e-3, draws: 2}
  eval: *eval
