"""The `train` command."""

import dataclasses
from typing import Any

from rl_tools.config import train_config
from rl_tools.envs.making import EnvSource, with_source
from rl_tools.stored import PACKAGE
from rl_tools.training.train_ratio import steps_to_spend_budget
from rl_tools.training.trainer import AgentTrainer
from trainkeel.checkpoints import open_checkpoint, run_checkpoints
from trainkeel.commands import refuse_other_run
from trainkeel.config import Overrides, Sources
from trainkeel.io import PathLike, check_output
from trainkeel.training import fit, refuse_busy


def train(
    out: PathLike, *, preset: str | None = None, config: Sources = (), overrides: Overrides = (), env: EnvSource = None
) -> dict[str, Any]:
    """Train an agent, or continue the run that is already in `out`.

    Args:
        out: The run folder.
        preset: The name of a preset, such as `cpu`.
        config: One or more YAML files, mappings or `TrainConfig`s. Later ones win.
        overrides: Final changes, such as `["env.id=Pendulum-v1"]` or `{"env.steps": 50_000}`.
        env: A function that makes an environment, to use instead of `env.id`. It may also be a single environment,
            which is then never copied or closed.

    Returns:
        The run's results, including the last `metrics` and the number of `env_steps`.

    Raises:
        UserError: If the config or the environment cannot be used, or `out` holds a different run.
        RunError: If an environment fails or training diverges.
    """
    trainer = build_trainer(out, preset=preset, config=config, overrides=overrides, env=env)
    return fit(trainer, trainer.config, out)


def build_trainer(
    out: PathLike, *, preset: str | None = None, config: Sources = (), overrides: Overrides = (), env: EnvSource = None
) -> AgentTrainer:
    """Check the arguments of `train` and return its trainer, untrained. The caller closes it, or `fit` does."""
    settings = train_config(preset, config, overrides)
    out = check_output(out, folder=True)
    refuse_other_run(out, PACKAGE)
    if run_checkpoints(out).all() and settings.run.steps == settings.most_updates:
        # The run may have used another train ratio so far, and then needs more updates to reach env.steps.
        last = open_checkpoint(out, "last", unread=["replay"])
        steps = max(settings.run.steps, steps_to_spend_budget(settings, last.step, last.read("pace")))
        settings = dataclasses.replace(settings, run=dataclasses.replace(settings.run, steps=steps))
    settings = dataclasses.replace(settings, env=with_source(settings.env, env))
    if settings.env.single:
        refuse_busy(out)  # A second command must not open the robot that a running one uses.
    return AgentTrainer(settings, out, env)
