# What `trainkeel doctor` runs for this package.
framework: torch
requires: [accelerate, cloudpickle, gymnasium]
trainers:
  agent:
    command: train --preset tiny
    cuda_graph: cuda_graph
    mid: train --preset gpu-small env.id=CartPole-v1 env.count=2
    mid_on_cpu: batch_size=4 replay.length=16
  pixels:
    command: train --preset tiny env.id=rl_tools.catch:Catch env.image_size=[16,16]
    checks: [agreement, bf16]
  control:
    command: train --preset tiny env.id=Pendulum-v1 model.kind=control eval.episodes=1
    checks: [agreement, bf16, resume]
verbs:
  eval:
    command: eval {agent} run.device={device}
  play:
    command: play {pixels} --video {out}/episode.gif run.device={device}
  collect:
    command: collect {agent} --episodes 2 --out {out}/episodes.npz run.device={device}
  export:
    command: export {agent} --out {out}/model
  import:
    skip: it needs a run of the original project
