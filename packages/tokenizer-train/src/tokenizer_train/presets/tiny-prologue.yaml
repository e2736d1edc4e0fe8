about: Like tiny, with a prologue, its companion prior, the GAN and EMA
extends: tiny
train:
  phases: 60:DO_L1-DO_L2-DO_GAN_G-DO_PRIOR_ENC,DO_GAN_D-DO_PRIOR_AR:1,1
  model: {variant: prologue, condition: constant, condition_dim: 8}
  prior: {condition: constant, condition_dim: 8}
  optimizer: {ema_half_life: 10}
  prior_optimizer: {ema_half_life: 10}
  loss: {gan_start: 4, prior_prologue: 0.1, prior_visual: 0.1}
  discriminator: {r1_every: 4}
  visual_dropout: 0.5
train-prior:
  model: {dropout: 0.1, embedding_dropout: 0.1}
  optimizer: {ema_half_life: 10}
  sampling: {prologue_guidance: 0.7, schedule: cosine, power: 0.2}
