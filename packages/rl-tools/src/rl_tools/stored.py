"""Trained agents on disk: runs, checkpoints and exports."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from rl_tools.config import TrainConfig
from rl_tools.configure import Overrides, named_keys
from rl_tools.envs.making import foreign_code
from rl_tools.models.agent import Agent
from rl_tools.spaces.trees import build_space, describe_space
from trainkeel.checkpoints import open_checkpoint, write_export
from trainkeel.config import flatten, load_config, to_dict
from trainkeel.errors import UserError
from trainkeel.files import PathLike

PACKAGE = "rl-tools"
Weights = Literal["auto", "ema", "raw"]
# What the commands on a trained agent may override; any other key would do nothing, or change what the agent sees.
ENV_KEYS = ("id", "kwargs", "wrappers", "count", "single", "workers", "action_repeat", "time_limit", "log_info")
CHANGEABLE = ("eval.", "run.device", *(f"env.{key}" for key in ENV_KEYS))


def describe(agent: Agent) -> dict[str, Any]:
    """What a checkpoint needs, besides config and weights, to build its agent again."""
    pair = {"observation": describe_space(agent.observations.space), "action": describe_space(agent.actions.space)}
    return {"package": PACKAGE, "spaces": pair}


class Stored:
    """A checkpoint or export of this package, with its config as changed by `overrides`. Its replay is not read."""

    def __init__(
        self, path: PathLike, checkpoint: str | int = "best", weights: Weights = "auto", overrides: Overrides = ()
    ) -> None:
        self.path, self.named = Path(path).expanduser(), named_keys(overrides)
        if self.path.suffix == ".pt" or (self.path / "latest.pt").exists():
            raise UserError(f"{path} looks like a run of the original; convert it with `{PACKAGE} import`")
        if weights not in ("auto", "raw"):
            raise UserError(f"weights: an agent keeps no average, so expected auto or raw, got {weights!r}")
        self.checkpoint = open_checkpoint(self.path, checkpoint, unread=["replay"])
        self.info = self.checkpoint.about.get("info", {})
        if self.info.get("package") != PACKAGE:
            raise UserError(f"{path} was not made by {PACKAGE}")
        machine = {"run.device": "auto", "run.precision": "auto"}  # What the training machine chose does not bind this.
        saved = self.checkpoint.about["config"]
        before, self.config = (load_config(TrainConfig, saved, machine, overrides=given) for given in ((), overrides))
        old, new = flatten(to_dict(before)), flatten(to_dict(self.config))
        if idle := sorted(key for key in new if old.get(key) != new[key] and not key.startswith(CHANGEABLE)):
            raise UserError(f"{idle[0]} cannot change in this command; only {', '.join(CHANGEABLE)} can")

    @property
    def env_steps(self) -> int | None:
        """Frames that it had collected; None for an imported agent, whose files do not say."""
        if "pace" in self.checkpoint:
            repeat = self.checkpoint.about["config"]["env"]["action_repeat"]
            return int(self.checkpoint.read("pace")["actions"] * repeat)
        return self.info.get("env_steps")  # type: ignore[no-any-return]

    def refuse_unnamed_code(self, keys: Sequence[str]) -> None:
        """A stored config may come from anyone: code named at these keys runs only if the caller names it too."""
        for key, names in foreign_code(self.config.env).items():
            if names and key in keys and key not in self.named:
                raise UserError(f"{self.path} needs to import {names[0]}; if you trust it, pass --allow-code")

    def weights(self) -> dict[str, torch.Tensor]:
        return dict(self.checkpoint.read("agent"))

    def agent(self) -> Agent:
        observations, actions = (build_space(self.info["spaces"][name]) for name in ("observation", "action"))
        with torch.random.fork_rng(devices=[]):  # Loading leaves the caller's generator alone.
            agent = Agent(self.config, observations, actions, self.config.env.image_size)
        agent.load_state_dict(self.weights())
        return agent.eval()


def load_model(
    path: PathLike, *, checkpoint: str | int = "best", weights: Weights = "auto", device: str | torch.device = "cpu"
) -> Agent:
    """The agent of a run or an export, with its spaces. It makes no environment, and imports none of a user's code.

    Args:
        checkpoint: `best` (the last, if the run ranks none), `last`, or a step.
    """
    return Stored(path, checkpoint, weights).agent().to(device)


def export(path: PathLike, out: PathLike, *, checkpoint: str | int = "best", weights: Weights = "auto") -> Path:
    """Write an agent's weights, config and spaces, without optimizer or replay, into the folder `out`."""
    stored = Stored(path, checkpoint, weights)
    config = dataclasses.replace(stored.config, run=dataclasses.replace(stored.config.run, init_from=None))
    about = {key: stored.checkpoint.about.get(key, {}) for key in ("step", "metrics")}
    info = stored.info | {"env_steps": stored.env_steps}
    return write_export(out, {"agent": stored.weights()}, config=to_dict(config), info=info, **about)
