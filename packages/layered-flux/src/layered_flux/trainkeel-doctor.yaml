# What `trainkeel doctor` runs for this package.
framework: torch
requires: [accelerate, cv2, diffusers, peft, scipy, skimage, threadpoolctl, transformers]
trainers:
  pixels:
    command: train --preset tiny synth.count=24
    # All designs have three elements, so that every step has about as many tokens as the one that is counted.
    mid: train --preset gpu-small synth.count=32 synth.elements=[3,3] synth.text=0 data.sort_window=1 batch_size=8
    mid_on_cpu: batch_size=1 synth.count=1 model.size=64 model.layers=1
  lora:
    command: train --preset tiny-lora batch_size=2
    checks: [agreement, bf16, resume]
  poster:
    command: train --preset tiny-poster batch_size=1 poster.reuse=4
    checks: [agreement, bf16]
verbs:
  synth:
    command: synth --preset tiny --n 2 --out {out}/designs
  decompose:
    command: decompose {synth}/designs --model {pixels} --out {out}/layers run.device={device}
  decompose-built-in:
    command: decompose {synth}/designs --out {out}/layers run.device={device}
  score:
    command: score {synth}/designs {decompose}/layers
  eval-pixels:
    command: eval {pixels} eval.test_designs=2 run.device={device}
  eval-lora:
    command: eval {lora} eval.test_designs=2 run.device={device}
  export:
    command: export {pixels} --out {out}/model
  import:
    skip: it needs the weights of the original project
