about: All of Fashion-MNIST as 49 tokens of 256 codes; both stages within 15 minutes on 2 cores
train:
  run: {log_every: 100, eval_every: 1000, save_every: 1000}
  data: {source: fashion-mnist, eval_fraction: 0.03, image_size: 28}
  phases: 8000:DO_L2:1
  batch_size: 32
  optimizer: &optimizer {name: muon, lr: 6e-3, warmup: 50, peak: 0.2, weight_decay: 0.01}
  loss: {forgive_overshoot: true}
  restart: {every: 50}
  model:
    codebook_size: 256
    encoder: &transformer {layers: 1, dim: 64, heads: 2, mlp_ratio: 3/2, patch_theta: 10}
    decoder: {<<: *transformer, layers: 2}
train-prior:
  run: {steps: 5000, log_every: 100, eval_every: 1000, save_every: 1000}
  batch_size: 32
  optimizer: *optimizer
  model: {layers: 3, dim: 64, heads: 2, mlp_ratio: 2}
  sampling: {guidance: 1.5}
  eval: {samples: 10000, batch_size: 500}
