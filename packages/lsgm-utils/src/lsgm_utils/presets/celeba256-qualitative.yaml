about: The paper's qualitative CelebA-HQ model
extends: celeba256
train:
  model: {nvae: {channel_mult: [1, 1, 2], num_latent_scales: 2, num_groups_per_scale: 10}}
train-prior:
  vae_optimizer: {lr: 8e-5}
  model: {channel_mult: [1, 1, 2, 2, 2]}
  sde: {sde_type: geometric_sde}
  objective: {ema_prior: true}
  kl: {min_coeff: 0.7}
