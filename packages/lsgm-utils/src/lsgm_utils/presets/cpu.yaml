about: All of binarised Fashion-MNIST on the light backbone; both stages within 15 minutes on 2 cores
train:
  run: &run {steps: 2400, log_every: 50, eval_every: 600, save_every: 600}
  data: {source: fashion-mnist, eval_fraction: 0.03, image_size: 28}
  batch_size: 512
  optimizer: &optimizer {name: muon, lr: 6e-3, end_lr: 1e-4, warmup: 30, betas: [0.9, 0.99]}
  # As in the paper, stage 1 ends with a KL coefficient below 1, which keeps more information in the latents.
  kl: {max_coeff: 0.7, ramp: 0.3}
  model: {light: {hidden: [256, 256], latents: 24}}
  eval: &eval {images: 2000, samples: 10000, batch_size: 500}
train-prior:
  run: *run
  batch_size: 512
  optimizer: {<<: *optimizer, end_lr: 0}
  vae_optimizer: {<<: *optimizer, lr: 2e-3, end_lr: 1e-5}
  model: {num_channels: 128}
  likelihood: {tol: 1e-4}
  eval: *eval
