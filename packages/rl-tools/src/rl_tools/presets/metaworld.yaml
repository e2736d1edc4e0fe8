about: Meta-World v3 from pixels, as published
extends: _pixels
train:
  env:
    id: rl_tools.suites.metaworld:make
    kwargs: {task: reach}
    workers: 16
    action_repeat: 2
    time_limit: 500
    log_info: {success: max}
