about: Balances CartPole in about a minute
extends: cpu
train:
  run: {log_every: 25, eval_every: 150}
  env: {steps: 7000}
  eval: {episodes: 10}
