"""Trained agents on disk: runs, checkpoints and exports."""

import os
from pathlib import Path
from typing import Any

import torch

from rl_tools.config import TrainConfig
from rl_tools.envs.making import foreign_code
from rl_tools.models.agent import Agent
from rl_tools.spaces.trees import build_space, describe_space
from trainkeel.commands import StoredModel, Weights
from trainkeel.config import flatten
from trainkeel.errors import UserError
from trainkeel.io import PathLike

PACKAGE = "rl-tools"
# What the commands on a trained agent may override; any other key would do nothing, or change what the agent sees.
ENV_KEYS = ("id", "kwargs", "wrappers", "action_repeat", "time_limit", "log_info")
POOL_KEYS = ("count", "single", "workers", "max_seconds")
EVAL_KEYS = ("episodes", "count", "seed", "greedy", "max_actions")
CHANGEABLE = (*(f"eval.{key}" for key in EVAL_KEYS), "run.device", *(f"env.{key}" for key in ENV_KEYS + POOL_KEYS))


def describe(agent: Agent) -> dict[str, Any]:
    """What a checkpoint needs, besides config and weights, to build its agent again."""
    pair = {"observation": describe_space(agent.observations.space), "action": describe_space(agent.actions.space)}
    return {"package": PACKAGE, "version": Stored.version, "spaces": pair}


class Stored(StoredModel[TrainConfig]):
    """A verified checkpoint or export of this package. Its replay is not read."""

    package, schemas, trained_parts, unread = PACKAGE, (TrainConfig,), ("agent",), ("replay",)

    def refuse_foreign(self) -> None:
        if self.path.suffix == ".pt" or (self.path / "latest.pt").exists():
            raise UserError(f"{self.path} looks like a run of the original; convert it with `{PACKAGE} import`")

    @property
    def env_steps(self) -> int | None:
        """Frames that it had collected; None for an imported agent, whose files do not say."""
        if "pace" in self.checkpoint:
            repeat = self.checkpoint.about["config"]["env"]["action_repeat"]
            return int(self.checkpoint.read("pace")["actions"] * repeat)
        return self.info.get("env_steps")  # type: ignore[no-any-return]

    @property
    def inputs(self) -> list[object]:
        """Besides the model, any file that the environment is given, such as a map."""
        given = [*flatten(self.trained.env.kwargs).values(), *flatten(self.config.env.kwargs).values()]
        return [*super().inputs, *filter(os.path.isfile, (value for value in given if isinstance(value, str)))]

    def code_at(self, key: str) -> str | None:
        return next(iter(foreign_code(self.config.env)[key]), None)

    def agent(self) -> Agent:
        observations, actions = (build_space(self.info["spaces"][name]) for name in ("observation", "action"))
        with torch.random.fork_rng(devices=[]):  # Loading leaves the caller's generator alone.
            agent = Agent(self.config, observations, actions, self.config.env.image_size)
        agent.load_state_dict(self.read("agent"))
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
    return stored.export(out, ["agent"], env_steps=stored.env_steps)
