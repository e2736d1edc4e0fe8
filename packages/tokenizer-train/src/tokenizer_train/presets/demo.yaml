about: Both stages in about a minute on the shipped Fashion-MNIST sample
train:
  run: {log_every: 25, eval_every: 200, save_every: 200}
  data: {image_size: 28}
  phases: 600:DO_L2:1
  batch_size: 24
  optimizer: &optimizer {name: muon, lr: 8e-3, warmup: 40}
  loss: {forgive_overshoot: true}
  restart: {every: 40}
  model:
    codebook_size: 128
    encoder: &transformer {layers: 1, dim: 48, heads: 2, mlp_ratio: 3/2, patch_theta: 10}
    decoder: {<<: *transformer, layers: 2}
train-prior:
  run: {steps: 1000, log_every: 25, eval_every: 250, save_every: 250}
  batch_size: 24
  optimizer: *optimizer
  model: {layers: 2, dim: 64, heads: 2, mlp_ratio: 3/2}
  sampling: {guidance: 2, temperature: 0.9, top_p: 0.9}
