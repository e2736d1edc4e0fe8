about: The real code in seconds, for tests
train:
  run: {steps: 40, log_every: 10, eval_every: 0, save_every: 20}
  env: {id: CartPole-v1, count: 2}
  # The ring wraps within the run.
  batch_size: 12
  replay: {length: 4, train_ratio: 12, capacity: 120}
  eval: {episodes: 2, open_loop: 8}
  model:
    deter: 16
    hidden: 8
    units: 8
    stoch: 4
    discrete: 4
    blocks: 2
    depth: 2
    img_layers: 1
    prototypes: 8
    prototype_dim: 4
    encoder: {layers: 1}
    decoder: {layers: 1, bspace: 2}
    reward: {bins: 15, limit: 4}
    critic: {layers: 1, bins: 15, limit: 4}
    actor: {layers: 1}
  loss: {imag_horizon: 3, horizon: 20, pro: {freeze: 5}}
  optimizer: {lr: 3e-3, warmup: 5}
