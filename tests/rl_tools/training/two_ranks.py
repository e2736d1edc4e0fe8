"""Run under torchrun: a straight run and a continued one, and how many different replicas the ranks end with."""

import json
import sys

from rl_tools.commands.train import build_trainer
from trainkeel import fit
from trainkeel.training import loop

loop.write_report = lambda folders: None
for out, steps in [(f"{sys.argv[1]}-straight", 20), (sys.argv[1], 10), (sys.argv[1], 20)]:
    keys = [f"run.steps={steps}", "run.eval_every=10", "eval.open_loop=0", *sys.argv[2:]]
    trainer = build_trainer(out, preset="tiny", overrides=keys)
    fit(trainer, trainer.config, out)
replicas = trainer.ranks.gather(b"".join(x.numpy().tobytes() for x in trainer.agent.state_dict().values()))
if trainer.ranks.is_main:
    print(json.dumps({"replicas": len(set(replicas)), "env_steps": trainer.pace.env_steps}))
