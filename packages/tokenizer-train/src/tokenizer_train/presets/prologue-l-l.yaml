about: Published, ImageNet 256, Prologue tokenizer L with prior L
extends: _prologue-l
train-prior:
  model: {layers: 24, dim: 1024, heads: 16}
  sampling: {prologue_guidance: 0.7, guidance: 2.5, schedule: cosine, power: 0.25, unguided: "nt2:0.95:0.9"}
