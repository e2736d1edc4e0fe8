about: The paper's CIFAR-10 model with the best likelihood
extends: _cifar10
train:
  model:
    nvae:
      num_channels_enc: 256
      num_channels_dec: 256
      num_preprocess_cells: 3
      num_postprocess_cells: 3
      num_cell_per_cond_enc: 3
      num_cell_per_cond_dec: 3
      num_groups_per_scale: 4
      num_latent_per_group: 45
      num_nf: 2
train-prior:
  optimizer: {spectral_penalty: 0.01}
  sde: {sde_type: geometric_sde}
  objective: {iw_sample_p: ll_uniform}
