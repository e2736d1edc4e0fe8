# What `trainkeel doctor` runs for this package.
framework: torch
requires: [accelerate, einops, scipy, simpleeval, sklearn]
trainers:
  tokenizer:
    command: train --preset tiny
    mid: train --preset gpu-small phases=99:DO_L1:1 data.workers=0
    mid_on_cpu: batch_size=4 model.encoder.layers=1 model.decoder.layers=1
  prologue:
    command: train --preset tiny-prologue
    checks: [agreement, bf16, resume]
    compared: loss.gan_start=0
  prior:
    command: train-prior --from {tokenizer}
verbs:
  sample:
    command: sample {prior} --n 4 --out {out}/samples.npz run.device={device}
    cuda_graph: sampling.cuda_graph
  reconstruct:
    command: reconstruct {tokenizer} --n 4 --out {out}/images.npz run.device={device}
  encode:
    command: encode {tokenizer} --source {sample}/samples.npz --out {out}/codes run.device={device}
  decode:
    command: decode {tokenizer} --source {encode}/codes --out {out}/pictures run.device={device}
  inpaint:
    command: inpaint {prior} --mask bottom --n 2 --completions 1 --out {out}/filled.npz run.device={device}
  score:
    command: score {prior} --source {sample}/samples.npz --out {out}/scores.csv run.device={device}
  tokenize:
    command: tokenize {tokenizer} --split validation --out {out}/tokens.npz run.device={device}
  eval-tokenizer:
    command: eval {tokenizer} eval.test_images=64 run.device={device}
  eval-prior:
    command: eval {prior} eval.test_images=64 eval.fit_images=200 run.device={device}
  export:
    command: export {prior} --out {out}/model
  fid:
    skip: it needs a feature network's weights, which are a download
  import:
    skip: it needs a checkpoint of the original project
