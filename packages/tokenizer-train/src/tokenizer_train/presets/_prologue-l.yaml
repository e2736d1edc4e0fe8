extends: _prologue
train:
  model:
    codebook_size: 4096
    decoder: {layers: 24, dim: 1024, heads: 16}
  loss: {perceptual_network: convnext}
