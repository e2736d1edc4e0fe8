about: The cld fine-tune on SynLayers' generator; set synth.designs and, if you have them, synth.photos, and synth.art with synth.elements
extends: cld
train:
  run: {steps: 30000}
  synth: {count: 20000, elements: [0, 0], sides: [0.25, 0.4], text: 0.35, tries: 300}
