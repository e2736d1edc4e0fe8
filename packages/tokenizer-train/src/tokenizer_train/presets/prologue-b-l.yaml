about: Published, ImageNet 256, Prologue tokenizer B with prior L
extends: _prologue
train-prior:
  model: {layers: 24, dim: 1024, heads: 16}
  sampling: {prologue_guidance: 0.8, guidance: 3.0, schedule: cosine, power: 0.225, unguided: "nt2:0.7:0.9"}
