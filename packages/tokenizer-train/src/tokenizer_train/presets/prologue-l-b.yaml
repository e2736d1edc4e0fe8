about: Published, ImageNet 256, Prologue tokenizer L with prior B
extends: _prologue-l
train-prior:
  sampling: {prologue_guidance: 0.65, guidance: 2.75, schedule: cosine, power: 0.25, unguided: "nt2:0.8:0.95"}
