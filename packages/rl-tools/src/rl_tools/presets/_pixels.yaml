about: What the suites that are played from pixels share
train:
  run: {log_every: 1250, eval_every: 2500, save_every: 10000}
  env: {steps: 1010000}
  model:
    encoder: {mlp_keys: $^, cnn_keys: image}
