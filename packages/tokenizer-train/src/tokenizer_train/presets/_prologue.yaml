extends: _paper
train:
  phases: 2000000:DO_L1-DO_LPIPS-DO_GAN_G-DO_PRIOR_ENC,DO_GAN_D-DO_PRIOR_AR:1,1
  model: {variant: prologue, latent_tokens: 16, prologue_codebook_size: 1024, prologue_temperature: 0.1}
  prior: {layers: 7, dim: 512, heads: 8}
  label_dropout: 1
  visual_dropout: 0.5
