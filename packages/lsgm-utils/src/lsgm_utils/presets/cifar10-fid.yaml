about: The paper's CIFAR-10 model with the best FID
extends: _cifar10
train:
  model:
    nvae:
      num_channels_enc: 128
      num_channels_dec: 128
      num_cell_per_cond_enc: 2
      num_cell_per_cond_dec: 2
      num_groups_per_scale: 20
      num_latent_per_group: 9
train-prior:
  run: {best_metric: null}
  objective: {iw_sample_p: drop_all_iw}
