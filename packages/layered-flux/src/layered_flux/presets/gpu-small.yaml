about: Your own designs at 128 pixels, from scratch, on one GPU; an untuned start
train:
  run: {steps: 100000, log_every: 100, eval_every: 5000, save_every: 2500, best_metric: layer_psnr}
  synth: {count: 50000, text: 0.5, text_sides: [0.4, 0.8]}
  model: {size: 128, grid: 8, layers: 12, heads: 12, mlp_ratio: 4, theta: 100, pixel_dim: 64}
  data: {sort_window: 16, shuffle_colours: true}
  batch_size: 32
  optimizer: {lr: 1e-3, weight_decay: 0.05, warmup: 0.01}
  noise: {pure: 0.75}
