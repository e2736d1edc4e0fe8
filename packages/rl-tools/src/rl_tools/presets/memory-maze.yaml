about: Memory Maze, as published
extends: _pixels
train:
  # The original counts each action twice but takes it once, so its steps and its limit are twice these.
  env:
    id: rl_tools.suites.memory_maze:make
    kwargs: {task: 9x9}
    count: 1
    steps: 50050000
    time_limit: 2000
