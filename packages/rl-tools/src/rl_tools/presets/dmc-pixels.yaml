about: DeepMind Control from pixels, as published
extends: _pixels
train:
  env:
    id: rl_tools.suites.dmc:make
    kwargs: {task: walker_walk, pixels: true}
    workers: 16
    action_repeat: 2
    time_limit: 1000
