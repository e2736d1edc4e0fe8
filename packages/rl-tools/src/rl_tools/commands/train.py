"""The `train` command."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from rl_tools.config import TrainConfig, train_config, user_keys
from rl_tools.data.episodes import Source
from rl_tools.data.sources import open_source
from rl_tools.envs.making import EnvSource, with_source
from rl_tools.stored import PACKAGE
from rl_tools.training.base import BaseTrainer
from rl_tools.training.offline import OfflineTrainer
from rl_tools.training.train_ratio import steps_to_spend_budget
from rl_tools.training.trainer import AgentTrainer
from trainkeel.checkpoints import open_checkpoint, run_checkpoints
from trainkeel.commands import PYTHON_OBJECT, refuse_other_run
from trainkeel.config import Overrides, Sources, as_list, named_keys, refuse_idle
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output
from trainkeel.scopes import restores_settings
from trainkeel.training import fit, refuse_busy

log = logging.getLogger(__name__)


@restores_settings
def train(
    out: PathLike,
    *,
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    env: EnvSource = None,
    data: Any = None,
) -> dict[str, Any]:
    """Train an agent, or continue the run that is already in `out`.

    Args:
        out: The run folder.
        preset: The name of a preset, such as `cpu`.
        config: One or more YAML files, mappings or `TrainConfig`s. Later ones win.
        overrides: Final changes, such as `["env.id=Pendulum-v1"]` or `{"env.steps": 50_000}`.
        env: A function that makes an environment, to use instead of `env.id`. It may also be a single environment,
            which is then never copied or closed.
        data: Logged episodes to use instead of `data.source`: a path, a `MinariDataset`, a mapping of arrays that
            are named as in an .npz file, or a list of such mappings.

    Returns:
        The run's results, including the last `metrics` and the number of `env_steps`.

    Raises:
        UserError: If the config, the environment or the data cannot be used, or `out` holds a different run.
        RunError: If an environment fails or training diverges.
    """
    trainer = build_trainer(out, preset=preset, config=config, overrides=overrides, env=env, data=data)
    return fit(trainer, trainer.config, out)


def build_trainer(
    out: PathLike,
    *,
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    env: EnvSource = None,
    data: Any = None,
) -> BaseTrainer:
    """Check the arguments of `train` and return its trainer, untrained. The caller closes it, or `fit` does."""
    settings = train_config(preset, config, overrides)
    out = check_output(out, folder=True)
    refuse_other_run(out, PACKAGE)
    data = settings.data.source if data is None else data
    if isinstance(data, str) and data == PYTHON_OBJECT:
        raise UserError("this run's episodes were a Python object; pass them as data=, or name them with data.source=")
    logged = None if data is None else open_source(data)
    if logged is None:
        if settings.data.offline:
            raise UserError("data.offline needs logged episodes; name them with data.source=")
        refuse_idle(named_keys(overrides), ["data.share", "loss.cloning"], "without data.source")
    else:
        settings = _with_action_repeat(logged, preset, config, overrides)
        settings = replace(settings, data=replace(settings.data, source=_stored_name(data)))
    settings = replace(settings, env=with_source(settings.env, env))
    if settings.env.single:
        refuse_busy(out)  # A second command must not open the robot that a running one uses.
    last = open_checkpoint(out, "last", unread=["replay"]) if run_checkpoints(out).all() else None
    earlier = last.about.get("info", {}) if last else None
    if last and ("logged" in last) != (logged is not None):
        was = "with" if "logged" in last else "without"
        raise UserError(f"this run was trained {was} data.source; start a new run from it with run.init_from")
    if logged and settings.data.offline:
        return OfflineTrainer(settings, env, logged, earlier)
    if settings.env.id is None:
        raise UserError("env.id is null; name an environment, or set data.offline=true to learn without one")
    if last and "pace" in last and settings.run.steps == settings.most_updates:
        # The run may have used another train ratio so far, and then needs more updates to reach env.steps.
        steps = max(settings.run.steps, steps_to_spend_budget(settings, last.step, last.read("pace")))
        settings = replace(settings, run=replace(settings.run, steps=steps))
    return AgentTrainer(settings, out, env, logged, earlier)


def _with_action_repeat(logged: Source, preset: str | None, config: Sources, overrides: Overrides) -> TrainConfig:
    """Return the config with the action repeat of the logged episodes, unless the user has asked for another."""
    settings, repeat = train_config(preset, config, overrides), logged.action_repeat
    if settings.env.action_repeat == repeat:
        return settings
    if "env.action_repeat" in user_keys(config, overrides):
        frames = f"{logged.name} was logged with an action repeat of {repeat}"
        raise UserError(f"env.action_repeat={settings.env.action_repeat}, but {frames}; the two must agree")
    log.info("env.action_repeat is %d, as in %s", repeat, logged.name)
    return train_config(preset, [*as_list(config), {"env": {"action_repeat": repeat}}], overrides)


def _stored_name(data: Any) -> str:
    """Return what the run's config says of its data. A path is made absolute, and a Minari id stays as it is."""
    if not isinstance(data, str | os.PathLike):
        return PYTHON_OBJECT
    path = Path(data).expanduser()
    return str(path.absolute() if path.exists() else data)
