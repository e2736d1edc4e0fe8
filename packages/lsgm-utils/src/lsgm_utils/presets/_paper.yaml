# Steps are the paper's epochs × training images / batch size, and warm-ups are fractions of those steps.
train:
  run: &run {log_every: 100, eval_every: 5000, save_every: 5000}
  data: {eval_fraction: 0.01}
  optimizer:
    name: adamax
    lr: 1e-2
    end_lr: 1e-4
    warmup: 0.025
    eps: 1e-3
    weight_decay: 3e-4
    spectral_penalty: 0.01
    gain_penalty: 0.01
  kl: {min_coeff: 1e-4, max_coeff: 0.7, ramp: 1}
  eval: &eval {batch_size: 64, images: 256}
  model: {backbone: nvae, nvae: {num_latent_per_group: 20}}
train-prior:
  run: *run
  # The paper's EMA decay of 0.9999 is a half-life of 6,931 updates.
  optimizer: {schedule: constant, eps: 1e-4, weight_decay: 3e-4, ema_half_life: 6931}
  vae_optimizer: {lr: 1e-4, end_lr: 1e-5, eps: 1e-3, weight_decay: 3e-4, spectral_penalty: 0.01, gain_penalty: 0.01}
  model:
    backbone: ncsnpp
    num_channels: 256
    num_blocks: 8
    dropout: 0.2
    embedding_dim: 128
    embedding_scale: 1000
    mixing_logit_init: -6
  objective: {drop_inactive_var: true}
  kl: {min_coeff: 0.7, ramp: 0.1}
  sampling: {tol: 1e-5}
  eval: *eval
