about: Published, ImageNet 256, the 2D baseline with prior B
extends: _paper
train-prior:
  sampling: {guidance: 10, schedule: cosine, power: 1.5, unguided: "nt:0.85"}
