about: Small tasks with vector observations, in a few minutes on a CPU
train:
  run: {log_every: 50, eval_every: 200, save_every: 1000}
  env: {id: CartPole-v1, count: 8, steps: 20000}
  batch_size: 16
  replay: {length: 8, train_ratio: 16, prefill: 64}
  eval: {episodes: 20}
  model:
    deter: 64
    hidden: 64
    units: 64
    stoch: 8
    discrete: 8
    blocks: 4
    depth: 4
    img_layers: 1
    encoder: {layers: 1}
    decoder: {layers: 1}
    reward: {bins: 63, limit: 8}
    critic: {layers: 2, bins: 63, limit: 8}
    actor: {layers: 2}
  loss: {imag_horizon: 10, horizon: 100, entropy: 3e-3, scales: {recon: 20}}
  optimizer: {lr: 2e-3, warmup: 20}
