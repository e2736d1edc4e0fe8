about: A start for a task of one's own on one GPU, with the published settings at size 12M
train:
  run: {log_every: 250, eval_every: 2500, save_every: 5000}
  env: {count: 16, steps: 500000}
  replay: {train_ratio: 128}
