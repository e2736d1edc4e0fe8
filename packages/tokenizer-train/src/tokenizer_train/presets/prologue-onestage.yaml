about: Published, ImageNet 256, Prologue B whose companion, of size B, is the final prior
extends: _prologue
train:
  prior: {layers: 12, dim: 768, heads: 12}
  label_dropout: 0.1
  sampling: {prologue_guidance: 0.8, guidance: 3.75, schedule: cosine, power: 0.25, unguided: "nt2:0.8:0.8"}
train-prior:
  sampling: {prologue_guidance: 0.8, guidance: 3.75, schedule: cosine, power: 0.25, unguided: "nt2:0.8:0.8"}
