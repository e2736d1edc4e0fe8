about: DeepMind Control from state, as published; name the task with env.kwargs.task
train:
  run: {log_every: 1250, eval_every: 2500, save_every: 10000}
  env:
    id: rl_tools.suites.dmc:make
    kwargs: {task: walker_walk}
    steps: 510000
    action_repeat: 2
    time_limit: 1000
  model:
    encoder: {mlp_keys: .*, cnn_keys: $^}
