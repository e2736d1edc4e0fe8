"""Loading and exporting trained agents."""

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
# The keys that `eval` and `play` may override. Any other key would do nothing, or change what the agent sees.
ENV_KEYS = ("id", "kwargs", "wrappers", "action_repeat", "time_limit", "log_info")
POOL_KEYS = ("count", "single", "workers", "max_seconds")
EVAL_KEYS = ("episodes", "count", "seed", "greedy", "max_actions")
CHANGEABLE = (*(f"eval.{key}" for key in EVAL_KEYS), "run.device", *(f"env.{key}" for key in ENV_KEYS + POOL_KEYS))


def describe(agent: Agent) -> dict[str, Any]:
    """Return the metadata that a checkpoint needs, besides its config and weights, to rebuild its agent."""
    pair = {"observation": describe_space(agent.observations.space), "action": describe_space(agent.actions.space)}
    return {"package": PACKAGE, "version": Stored.version, "spaces": pair}


class Stored(StoredModel[TrainConfig]):
    """A verified checkpoint or export of this package. Its replay is not read."""

    package = PACKAGE
    schemas = (TrainConfig,)
    trained_parts = ("agent",)
    unread = ("replay",)

    def refuse_foreign(self) -> None:
        if self.path.suffix == ".pt" or (self.path / "latest.pt").exists():
            raise UserError(f"{self.path} looks like a run of the original; convert it with `{PACKAGE} import`")

    @property
    def env_steps(self) -> int | None:
        """The number of frames that the agent had collected, or None for an imported agent."""
        if "pace" in self.checkpoint:
            repeat = self.checkpoint.about["config"]["env"]["action_repeat"]
            return int(self.checkpoint.read("pace")["actions"] * repeat)
        return self.info.get("env_steps")  # type: ignore[no-any-return]

    @property
    def inputs(self) -> list[object]:
        """The paths that an output must not replace: the model, and any file in `env.kwargs`, such as a map."""
        given = [*flatten(self.trained.env.kwargs).values(), *flatten(self.config.env.kwargs).values()]
        return [*super().inputs, *filter(os.path.isfile, (value for value in given if isinstance(value, str)))]

    def code_at(self, key: str) -> str | None:
        return next(iter(foreign_code(self.config.env)[key]), None)

    def agent(self) -> Agent:
        observations, actions = (build_space(self.info["spaces"][name]) for name in ("observation", "action"))
        with torch.random.fork_rng(devices=[]):  # Loading must not advance the caller's generator.
            agent = Agent(self.config, observations, actions, self.config.env.image_size)
        agent.load_state_dict(self.read("agent"))
        return agent.eval()


def load_model(
    path: PathLike, *, checkpoint: str | int = "best", weights: Weights = "auto", device: str | torch.device = "cpu"
) -> Agent:
    """Load a trained agent. This makes no environment and imports none of the user's code.

    Args:
        path: A run folder, a checkpoint or an export.
        checkpoint: `best`, `last` or a step. If the run ranks no checkpoints, `best` is the last one.
        weights: `auto` or `raw`, which are the same here, because an agent has no EMA weights.
        device: The device for the weights.

    Returns:
        The agent, which knows its spaces.

    Raises:
        UserError: If `path` holds no intact agent.
    """
    return Stored(path, checkpoint, weights).agent().to(device)


def export(path: PathLike, out: PathLike, *, checkpoint: str | int = "best", weights: Weights = "auto") -> Path:
    """Write an agent's weights, config and spaces to a folder, without its optimizer and replay.

    Args:
        path: A run folder, a checkpoint or an export.
        out: The folder to write.
        checkpoint: `best`, `last` or a step. If the run ranks no checkpoints, `best` is the last one.
        weights: `auto` or `raw`, which are the same here, because an agent has no EMA weights.

    Returns:
        The path of the export.

    Raises:
        UserError: If `path` holds no intact agent, or `out` holds something that may not be replaced.
    """
    stored = Stored(path, checkpoint, weights)
    return stored.export(out, ["agent"], env_steps=stored.env_steps)
