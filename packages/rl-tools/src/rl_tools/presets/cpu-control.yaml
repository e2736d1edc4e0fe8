about: Control from states on a CPU; name a DeepMind Control task with env.kwargs.task, or any other with env.id
train:
  run: {log_every: 250, eval_every: 5000, save_every: 5000}
  env: {id: rl_tools.suites.dmc:make, count: 4, steps: 100000, action_repeat: 2}
  # One update for every two actions. A window of two rows is one step; longer windows give n-step returns.
  batch_size: 128
  replay: {length: 2, train_ratio: 128, prefill: 64}
  eval: {episodes: 10}
  model:
    kind: control
    units: 128
    actor: {layers: 2}
    critic: {layers: 2}
  loss: {horizon: 50, imag_horizon: 3}  # The second counts only with loss.imagined_share.
  optimizer: {lr: 1e-3, warmup: 20}
