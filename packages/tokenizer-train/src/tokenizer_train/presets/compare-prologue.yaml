about: The Prologue side of that benchmark, with as many steps as fit the same time
extends: compare-2d
train:
  phases: 2130:DO_L2-DO_PRIOR_ENC,DO_PRIOR_AR:1,1
  model: {variant: prologue, latent_tokens: 6, prologue_codebook_size: 64}
  prior: {layers: 1, dim: 32, heads: 1, mlp_ratio: 3/2}
  prior_optimizer: {name: muon, lr: 6e-3, warmup: 50, peak: 0.2}
  loss: {prior_prologue: 0.03, prior_visual: 0.3, prologue_diversity: 0.03}
  label_dropout: 1
  visual_dropout: 0.5
train-prior:
  run: {steps: 1180}
