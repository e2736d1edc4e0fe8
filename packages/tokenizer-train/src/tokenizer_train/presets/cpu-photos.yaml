about: Your own colour photos at their own scale, at 1 bit a pixel; set data.source. Needs the extra perceptual
train:
  run: {log_every: 100, eval_every: 1000, save_every: 1000}
  data: {image_size: 64, channels: 3, crop: native, flip: true, eval_fraction: 0.1}
  phases: 10000:DO_L2:1 1000:DO_L2-DO_LPIPS:1
  batch_size: 8
  optimizer: &optimizer {name: muon, lr: 1.5e-3, warmup: 50, peak: 0.2, weight_decay: 0.01}
  # At this weight, the perceptual loss's gradient is about a quarter of the pixels'.
  loss: {forgive_overshoot: true, perceptual_network: timm-features/resnet18.a1_in1k, perceptual: 0.003}
  model:
    network: convolution
    quantizer: fsq
    codebook_size: 256
    codes_per_patch: 2
    encoder: &network {layers: 2, dim: 64}
    decoder: *network
train-prior:
  run: {steps: 2000, log_every: 100, eval_every: 500, save_every: 500}
  batch_size: 8
  optimizer: *optimizer
  model: {layers: 3, dim: 64, heads: 2, mlp_ratio: 2}
