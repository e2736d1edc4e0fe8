about: The real code in seconds, for tests
train:
  run: {log_every: 10, eval_every: 0, save_every: 20}
  data: {image_size: 28}
  phases: 40:DO_L2:1
  batch_size: 12
  # No decay, so that a run that is extended equals one that was long from the start.
  optimizer: &optimizer {name: muon, lr: 6e-3, schedule: constant, warmup: 5}
  restart: {every: 10, until: 1}
  eval: &eval {images: 64, samples: 100, fit_images: 1000}
  model:
    codebook_size: 32
    code_dim: 4
    encoder: &transformer {layers: 1, dim: 16, heads: 1, mlp_ratio: 2}
    decoder: *transformer
    prologue_encoder: *transformer
    latent_tokens: 4
    prologue_codebook_size: 16
  prior: *transformer
  prior_optimizer: *optimizer
  discriminator: {dim: 4, layers: 2}
  discriminator_optimizer: {schedule: constant, warmup: 5}
train-prior:
  run: {steps: 40, log_every: 10, eval_every: 0, save_every: 20}
  batch_size: 12
  optimizer: *optimizer
  eval: *eval
  model: *transformer
  sampling: {guidance: 1.5}
