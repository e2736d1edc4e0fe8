about: A start for your own images at 64 pixels on one GPU; its schedules scale with run.steps
train:
  run: {steps: 40000, log_every: 100, eval_every: 2000, save_every: 2000}
  data: {image_size: 64, flip: true}
  batch_size: 64
  optimizer: {name: adamax, lr: 5e-3, end_lr: 1e-4, eps: 1e-3, weight_decay: 3e-4, spectral_penalty: 0.01, gain_penalty: 0.01}
  kl: {max_coeff: 0.7, ramp: 0.5}
  eval: &eval {images: 512, batch_size: 64}
  model:
    backbone: nvae
    nvae:
      arch_instance: res_bnswish
      num_channels_enc: 48
      num_channels_dec: 48
      channel_mult: [1, 2, 4]
      num_preprocess_blocks: 2
      num_groups_per_scale: 4
      num_latent_per_group: 8
train-prior:
  run: {steps: 100000, log_every: 100, eval_every: 5000, save_every: 5000, best_metric: null}
  batch_size: 64
  optimizer: {lr: 3e-4, end_lr: 3e-5, ema_half_life: 1000}
  model:
    backbone: ncsnpp
    num_channels: 128
    num_blocks: 2
    channel_mult: [1, 2, 2]
    fir: true
    dropout: 0.1
    embedding_dim: 128
    embedding_scale: 1000
    mixing_logit_init: -1
  objective: {iw_sample_p: drop_sigma2t_iw}
  kl: {min_coeff: 0.7}
  eval: *eval
