"""`train`."""

import dataclasses
from typing import Any

from rl_tools.configure import train_config
from rl_tools.envs.making import EnvSource, with_source
from rl_tools.stored import PACKAGE
from rl_tools.training.pace import steps_to_spend_budget
from rl_tools.training.trainer import AgentTrainer
from trainkeel.checkpoints import open_checkpoint, run_checkpoints
from trainkeel.commands import refuse_other_run
from trainkeel.config import Overrides, Sources
from trainkeel.io import PathLike, check_output
from trainkeel.training import fit, refuse_busy


def train(
    out: PathLike, *, preset: str | None = None, config: Sources = (), overrides: Overrides = (), env: EnvSource = None
) -> dict[str, Any]:
    """Train an agent in the folder `out`, or continue the run there, and return its results.

    Args:
        config: One or more YAML files, mappings or `TrainConfig`s; later ones win.
        overrides: Such as `["env.id=Pendulum-v1"]` or `{"env.steps": 50_000}`.
        env: Replaces `env.id`: a function that makes an environment, or a single one, which is left open.
    """
    trainer = build_trainer(out, preset=preset, config=config, overrides=overrides, env=env)
    return fit(trainer, trainer.config, out)


def build_trainer(
    out: PathLike, *, preset: str | None = None, config: Sources = (), overrides: Overrides = (), env: EnvSource = None
) -> AgentTrainer:
    """Check the arguments of `train` and return its trainer, untrained. The caller closes it, or `fit` does."""
    settings, out = train_config(preset, config, overrides), check_output(out, folder=True)
    refuse_other_run(out, PACKAGE)
    if run_checkpoints(out).all() and settings.run.steps == settings.most_updates:
        last = open_checkpoint(out, "last", unread=["replay"])
        steps = max(settings.run.steps, steps_to_spend_budget(settings, last.step, last.read("pace")))
        settings = dataclasses.replace(settings, run=dataclasses.replace(settings.run, steps=steps))
    settings = dataclasses.replace(settings, env=with_source(settings.env, env))
    if settings.env.single:
        refuse_busy(out)  # Before a second command reaches for the robot.
    return AgentTrainer(settings, out, env)
