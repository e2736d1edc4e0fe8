about: Published, ImageNet 256, a prologue added to the 2d tokenizer in run.init_from, with prior B
extends: _prologue
train:
  run: {best_metric: eval/bits_per_token}
  phases: 2600000:DO_PRIOR_ENC,DO_PRIOR_AR:1,1
  model:
    variant: post
    prologue_encoder: {layers: 10, dim: 512, heads: 8, mlp_ratio: 11/4, rope_axes: [20, 20, 24]}
train-prior:
  sampling: {prologue_guidance: 0.6, guidance: 3.75, schedule: cosine, power: 0.25, unguided: "nt2:0.8:0.8"}
