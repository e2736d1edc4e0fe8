about: Atari with 100,000 actions, as published, at size 200M
extends: _pixels
train:
  run: {log_every: 150, eval_every: 312, save_every: 2500}
  env:
    id: rl_tools.suites.atari:make
    kwargs: {task: alien}
    count: 1
    steps: 410000
    action_repeat: 4
    time_limit: 108000
  replay: {train_ratio: 128}
  eval: {episodes: 100}
  model: {size: 200M}
