about: The paper's quantitative CelebA-HQ model
extends: _paper
train:
  run: {steps: 84375}
  data: {source: <not set>, image_size: 256, channels: 3, flip: true}
  batch_size: 64
  optimizer: {spectral_penalty: 0.03, gain_penalty: 0.03}
  kl: {max_coeff: 1}
  sampling: {batch_statistics: true}
  eval: {batch_size: 16, images: 64}
  model:
    decoder_dist: dml
    num_x_bits: 5
    nvae:
      num_channels_enc: 64
      num_channels_dec: 64
      channel_mult: [1, 1, 2, 4]
      num_cell_per_cond_enc: 2
      num_cell_per_cond_dec: 2
      num_latent_scales: 3
      num_groups_per_scale: 8
      num_nf: 2
      progressive_input_vae: input_skip
train-prior:
  run: {steps: 421875, best_metric: null}
  batch_size: 64
  optimizer: {lr: 1e-4, warmup: 0.02, spectral_penalty: 0.01, gain_penalty: 0.01}
  vae_optimizer: {warmup: 0.02, spectral_penalty: 0.1, gain_penalty: 0.1}
  model: {channel_mult: [1, 2, 2, 2], fir: true}
  objective: {vae: disjoint, iw_sample_p: drop_sigma2t_iw, iw_sample_q: ll_iw}
  kl: {min_coeff: 1}
  sampling: {tol: 1e-2, batch_statistics: true}
  eval: {batch_size: 16, images: 64}
