# What the published ImageNet runs share (arXiv 2605.06137).
train:
  run: {seed: 42, log_every: 25, eval_every: 200000, save_every: 20000}
  data: {source: imagenet/train, image_size: 256, channels: 3, crop: random, flip: true}
  phases: 1500000:DO_L1-DO_LPIPS-DO_GAN_G,DO_GAN_D:1,1
  batch_size: 256
  optimizer:
    <<: &rate {lr: 1e-4, end_lr: 1e-5, warmup: 20000, peak: 100000, betas: [0, 0.99], clip: 0}
    ema_half_life: 1000
  discriminator_optimizer: {<<: *rate, weight_decay: 1e-4}
  prior_optimizer: {<<: *rate, betas: [0.9, 0.99], weight_decay: 0.03, ema_half_life: 2500}
  eval: &eval {features: inception, samples: 50000, batch_size: 200}
  model:
    patch_size: 16
    codebook_size: 16384
    code_dim: 14
    condition: constant
    encoder: &base {layers: 12, dim: 768, heads: 12, rope_axes: [20, 20, 24]}
    decoder: *base
  prior: &prior {layers: 12, dim: 768, heads: 12, rope_axes: [24, 20, 20], condition: constant}
train-prior:
  run: {steps: 500000, seed: 42, log_every: 25, eval_every: 10000, save_every: 10000}
  batch_size: 2048
  tokens: {crops: ten}
  optimizer: {lr: 4e-4, end_lr: 1e-5, warmup: 62500, peak: 0, betas: [0.9, 0.96], weight_decay: 0.03, ema_half_life: 2500}
  eval: *eval
  model: {<<: *prior, dropout: 0.1, embedding_dropout: 0.1}
