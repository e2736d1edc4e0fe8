about: DMC-Subtle, where the object that matters is tiny, with R2-Dreamer
extends: dmc-pixels
train:
  env: {kwargs: {task: reacher_subtle}}
  model: {rep_loss: r2dreamer}
