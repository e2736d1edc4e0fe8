about: About a minute for both stages, on the shipped sample of Fashion-MNIST
extends: cpu
train:
  run: &run {steps: 400, log_every: 20, eval_every: 100, save_every: 200}
  data: {source: sample, eval_fraction: 0.05}
  batch_size: 128
  model: {light: {hidden: [128, 128], latents: 16}}
  eval: &eval {images: 200, samples: 2000}
train-prior:
  run: *run
  batch_size: 128
  model: {num_blocks: 2}
  vae_optimizer: {lr: 1e-3}
  eval: *eval
