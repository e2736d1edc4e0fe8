about: Published, ImageNet 256, Prologue tokenizer L with prior XL
extends: _prologue-l
train-prior:
  model: {layers: 32, dim: 1280, heads: 20}
  sampling: {prologue_guidance: 0.7, guidance: 2.25, schedule: cosine, power: 0.225, unguided: "nt2:1.0:0.9"}
