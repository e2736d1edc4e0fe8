about: The paper's Omniglot model; set data.source to chardata.mat
extends: _paper
train:
  run: {steps: 38039}
  data: {source: <not set>, image_size: 28, channels: 1}
  kl: {max_coeff: 1}
  model:
    decoder_dist: bin
    padding: 2
    nvae:
      num_channels_enc: 64
      num_channels_dec: 64
      num_cell_per_cond_enc: 3
      num_cell_per_cond_dec: 3
      num_groups_per_scale: 3
train-prior:
  run: {steps: 285293}
  optimizer: {lr: 3e-4, warmup: 0.01333, spectral_penalty: 0.001, gain_penalty: 0.001}
  vae_optimizer: {warmup: 0.01333}
  model: {channel_mult: [1, 1, 1]}
