about: Your clip art (synth.art=FOLDER) and text at 64 pixels, from scratch, in under an hour
extends: cpu
train:
  run: {steps: 5000}
  synth: {count: 8000, elements: [1, 3], text: 0.6, text_sides: [0.4, 0.8]}
  model: {size: 64, grid: 8, heads: 3}
