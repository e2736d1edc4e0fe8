about: Published, ImageNet 256, Prologue tokenizer B with prior XL
extends: _prologue
train-prior:
  model: {layers: 32, dim: 1280, heads: 20}
  sampling: {prologue_guidance: 0.8, guidance: 2.75, schedule: cosine, power: 0.25, unguided: "nt2:0.8:0.9"}
