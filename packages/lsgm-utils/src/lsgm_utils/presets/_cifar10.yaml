extends: _paper
train:
  run: {steps: 78125}
  data: {source: <not set>, image_size: 32, channels: 3, flip: true}
  batch_size: 256
  optimizer: {warmup: 0.0125}
  model: {decoder_dist: dml, nvae: {arch_instance: res_bnswish}}
train-prior:
  run: {steps: 366211}
  batch_size: 256
  optimizer: {lr: 1e-4, warmup: 0.002667, gain_penalty: 0.01}
  vae_optimizer: {warmup: 0.002667}
  model: {num_channels: 512, channel_mult: [1, 1, 1], fir: true, mixing_logit_init: -3}
  objective: {drop_inactive_var: false}
  sampling: {ode_eps: 1e-6}
  likelihood: {ode_eps: 1e-6}
