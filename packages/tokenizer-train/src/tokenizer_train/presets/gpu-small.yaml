about: A start for your own images at 128 pixels on one GPU; its schedule scales with run.steps
train:
  run: {log_every: 100, eval_every: 5000, save_every: 5000}
  data: {image_size: 128, crop: random, flip: true}
  # The GAN joins for the second half, once reconstructions are close.
  phases: 40000:DO_L1-DO_LPIPS:1 80000:DO_L1-DO_LPIPS-DO_GAN_G,DO_GAN_D:1,1
  batch_size: 64
  optimizer: {name: muon, lr: 5e-4, end_lr: 1e-5, weight_decay: 0.01, ema_half_life: 500}
  discriminator_optimizer: {lr: 1e-4, end_lr: 1e-5, betas: [0, 0.99], weight_decay: 1e-4}
  restart: {every: 200}
  model:
    patch_size: 8
    codebook_size: 4096
    code_dim: 14
    encoder: &transformer {layers: 6, dim: 384, heads: 6}
    decoder: {<<: *transformer, layers: 8}
train-prior:
  run: {steps: 50000, log_every: 100, eval_every: 2500, save_every: 2500}
  batch_size: 128
  optimizer: {name: muon, lr: 1e-3, end_lr: 1e-5, weight_decay: 0.03, betas: [0.9, 0.96]}
  model: {layers: 10, dim: 512, heads: 8, dropout: 0.1, embedding_dropout: 0.1}
  sampling: {guidance: 2}
