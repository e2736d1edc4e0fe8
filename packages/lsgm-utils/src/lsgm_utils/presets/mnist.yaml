about: The paper's MNIST model; set data.source to MNIST's IDX files
extends: _paper
train:
  run: {steps: 60000}
  data: {source: <not set>, image_size: 28, channels: 1}
  batch_size: 200
  model:
    decoder_dist: bin
    padding: 2
    nvae:
      num_channels_enc: 64
      num_channels_dec: 64
      channel_mult: [1, 2, 2]
      num_preprocess_blocks: 2
      num_preprocess_cells: 3
      num_postprocess_cells: 3
      num_groups_per_scale: 2
train-prior:
  run: {steps: 375000}
  optimizer: {lr: 3e-4, warmup: 0.025}
  vae_optimizer: {warmup: 0.025}
  model: {channel_mult: [1, 1]}
