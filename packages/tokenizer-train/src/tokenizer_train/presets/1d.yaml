about: Published, ImageNet 256, the 1D baseline with prior B
extends: _paper
train:
  model: {variant: 1d, latent_tokens: 256}
train-prior:
  sampling: {guidance: 19, schedule: cosine, power: 1.75, unguided: "nt:0.85"}
