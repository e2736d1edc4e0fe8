"""Loading and exporting trained agents."""

import copy
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from rl_tools.config import TrainConfig
from rl_tools.envs.making import foreign_code
from rl_tools.models.agent import Agent
from rl_tools.spaces.trees import build_space, describe_space
from trainkeel.checkpoints import write_export
from trainkeel.commands import StoredModel, Weights, untrusted_code
from trainkeel.config import Overrides, flatten, load_config, named_keys, to_dict
from trainkeel.errors import UserError
from trainkeel.io import PathLike

PACKAGE = "rl-tools"
# The keys that `eval` and `play` may override. Any other key would do nothing, or change what the agent sees.
ENV_KEYS = ("id", "kwargs", "wrappers", "action_repeat", "time_limit", "log_info")
POOL_KEYS = ("count", "single", "workers", "max_seconds", "action_masks")
EVAL_KEYS = ("episodes", "count", "seed", "greedy", "deterministic", "max_actions")
CHANGEABLE = (
    *(f"eval.{key}" for key in EVAL_KEYS),
    "run.device",
    "run.deterministic",
    *(f"env.{key}" for key in ENV_KEYS + POOL_KEYS),
)


def describe(agent: Agent) -> dict[str, Any]:
    """Return the metadata that a checkpoint needs, besides its config and weights, to rebuild its agent."""
    pair = {"observation": describe_space(agent.observations.space), "action": describe_space(agent.actions.space)}
    return {"package": PACKAGE, "version": Stored.version, "spaces": pair, "action_masks": agent.action_masks}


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
    def step(self) -> int:
        return self.checkpoint.step

    @property
    def env_steps(self) -> int | None:
        """The number of frames that the agent had collected, or None if it was not trained online by `train`."""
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
        agent = _build(self.config, self.info)
        agent.load_state_dict(self.read("agent"))
        agent.is_loaded = True
        return agent.eval()


class InMemory:
    """An agent that a Python call gave in place of a path, with what the commands use of `Stored`."""

    step = env_steps = None

    def __init__(self, agent: Agent, overrides: Overrides, allow_code: bool) -> None:
        self._agent, self.named = agent, named_keys(overrides)
        self.allow_code = allow_code or not agent.is_loaded
        self.inputs: list[object] = []
        if idle := sorted(key for key in self.named if not key.startswith(CHANGEABLE)):
            raise UserError(f"{idle[0]} cannot change in this command; only {', '.join(CHANGEABLE)} can")
        # A plain AgentConfig names no environment.
        known = {"env": {"id": None}}, to_dict(agent.config), {"env.image_size": agent.observations.image_size}
        self.trained = load_config(TrainConfig, *known)
        self.config = load_config(TrainConfig, self.trained, {"run.device": str(agent.device)}, overrides=overrides)

    def refuse_unnamed_code(self, keys: Iterable[str]) -> None:
        for key in keys:
            if not self.allow_code and key not in self.named and (code := foreign_code(self.config.env)[key]):
                raise untrusted_code("this loaded agent", f"{key}={code[0]}")

    def agent(self) -> Agent:
        """Return a copy, so that moving it to another device leaves the caller's agent alone."""
        return copy.deepcopy(self._agent).eval()

    def export(self, out: PathLike, parts: Iterable[str], files: Mapping[str, bytes], **info: Any) -> Path:
        agent, config = self._agent, to_dict(self.config)
        info |= describe(agent) | {"weights": "raw"}
        if _structure(agent) != _structure(_build(self.config, info)):
            raise UserError(
                "this agent has modules of your own, which load_model could not rebuild; save its state_dict"
            )
        if broken := [name for name, x in agent.state_dict().items() if not x.isfinite().all()]:
            raise UserError(f"this agent's {broken[0]} is not finite; a batch held such a value, or training diverged")
        config["run"] |= {"init_from": None, "wandb": None}
        return write_export(out, {"agent": agent, **files}, step=0, metrics={}, identity={}, config=config, info=info)


Model = Stored | InMemory


def learned_without_environment(model: Model) -> bool:
    """Say whether an agent's spaces come from its logged data, so that its range of actions may be a guess."""
    return model.trained.data.offline and model.trained.env.id is None


def open_model(
    path: PathLike | Agent, checkpoint: str | int, weights: Weights, overrides: Overrides = (), allow_code: bool = False
) -> Model:
    """Open what a command was given as its trained agent."""
    if not isinstance(path, Agent):
        return Stored(path, checkpoint, weights, overrides, CHANGEABLE, allow_code)
    if checkpoint not in ("best", "last") or weights == "ema":
        raise UserError("an Agent has only its present weights; leave out checkpoint= and weights=")
    return InMemory(path, overrides, allow_code)


def _build(config: TrainConfig, info: Mapping[str, Any]) -> Agent:
    """Return a new agent for a config and the result of `describe`."""
    observations, actions = (build_space(info["spaces"][name]) for name in ("observation", "action"))
    with torch.random.fork_rng(devices=[]):  # Loading must not advance the caller's generator.
        return Agent(config, observations, actions, config.env.image_size, action_masks=info.get("action_masks", False))


def _structure(agent: Agent) -> list[object]:
    """Return the classes of an agent's parts, and the names and shapes of its weights."""
    shapes = [(name, x.shape) for name, x in agent.state_dict().items()]
    return [*(type(module) for module in agent.modules() if module is not agent), *shapes]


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
