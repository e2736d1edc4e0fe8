"""`train`."""

import dataclasses
from pathlib import Path
from typing import Any

from rl_tools.configure import Overrides, Sources, train_config
from rl_tools.envs.making import EnvSource, with_source
from rl_tools.stored import PACKAGE
from rl_tools.training.trainer import AgentTrainer
from trainkeel.checkpoints import run_checkpoints
from trainkeel.errors import UserError
from trainkeel.files import PathLike, check_output
from trainkeel.loop import fit


def train(
    out: PathLike, *, preset: str | None = None, config: Sources = (), overrides: Overrides = (), env: EnvSource = None
) -> dict[str, Any]:
    """Train an agent in the folder `out`, or continue the run there, and return its results.

    Args:
        config: One or more YAML files, mappings or `TrainConfig`s; later ones win.
        overrides: Such as `["env.id=Pendulum-v1"]` or `{"env.steps": 50_000}`.
        env: Replaces `env.id`: a function that makes an environment, or a single one, which is left open.
    """
    settings, out = train_config(preset, config, overrides), check_output(out, folder=True)
    for checkpoint in run_checkpoints(out).all():
        if checkpoint.about.get("info", {}).get("package") != PACKAGE and not checkpoint.damage():
            raise UserError(f"{out} holds another kind of run; choose another --out")
    trainer = AgentTrainer(dataclasses.replace(settings, env=with_source(settings.env, env)), Path(out), env)
    return fit(trainer, trainer.config, out) | {"env_steps": trainer.env_steps}
