about: Published, ImageNet 256, Prologue tokenizer B with prior B
extends: _prologue
train-prior:
  sampling: {prologue_guidance: 0.7, guidance: 3.75, schedule: cosine, power: 0.2, unguided: "nt2:0.7:0.9"}
