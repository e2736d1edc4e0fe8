"""The config of a training run, and how it is loaded. The agent's own config is in `models/config.py`."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from rl_tools.models.config import AgentConfig
from trainkeel.config import (
    Overrides,
    Presets,
    RunConfig,
    Sources,
    as_list,
    at_least,
    fixed,
    load_config,
    named_keys,
    read_yaml,
    require,
    to_dict,
    within,
)

PRESETS = Presets(Path(__file__).with_name("presets"))


@dataclass(frozen=True, kw_only=True)
class EnvConfig:
    id: str = fixed("CartPole-v1")  # A Gymnasium id, module:Id-v0 or module:factory.
    # Keyword arguments for gymnasium.make, or for the factory.
    kwargs: dict[str, Any] = field(default_factory=dict, metadata={"fixed": True})
    # Each is module:Wrapper, or {module:Wrapper: {its keyword arguments}}. The first is the innermost.
    wrappers: tuple[Any, ...] = fixed(())
    # The number of copies of the environment in each training process.
    count: int = field(default=16, metadata={"fixed": True, "minimum": 1, "maximum": 4096})
    single: bool = fixed(False)  # Set this for a robot: the environment is never copied, and no action is replayed.
    workers: int = at_least(0, 0)  # The number of worker processes that step the environments; 0 uses none.
    # The longest that a step or a reset may take before the run saves and stops. It implies at least one worker.
    max_seconds: float | None = at_least(None, 0.001)
    steps: int | None = at_least(None, 1)  # The budget, in frames: actions × action_repeat.
    action_repeat: int = fixed(1, 1)  # The number of frames for which an action is held. Their rewards add up.
    time_limit: int | None = fixed(None, 1)  # The longest episode, in frames. It replaces a registered limit.
    # The height and width to which all images are resized; null keeps their own.
    image_size: tuple[int, int] | None = field(default=None, metadata={"fixed": True, "minimum": 2, "maximum": 4096})
    # Keys of `info`, with / for nesting, and how to reduce each one over an episode for the log.
    log_info: dict[str, Literal["last", "sum", "mean", "max", "min"]] = field(default_factory=dict)
    # Whether a seed and the actions reproduce an episode; null asks the environment's metadata.
    replayable: bool | None = None

    def __post_init__(self) -> None:
        require(not (self.single and self.replayable), "replayable", "cannot be true with env.single")
        for entry in self.wrappers:
            pair = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else (entry, {})
            named = isinstance(pair[0], str) and ":" in pair[0] and isinstance(pair[1], dict)
            require(named, "wrappers", f"expected module:Wrapper or {{module:Wrapper: {{key: value}}}}, got {entry}")

    @property
    def instances(self) -> int:
        return 1 if self.single else self.count

    @property
    def named_wrappers(self) -> list[tuple[str, dict[str, Any]]]:
        return [(entry, {}) if isinstance(entry, str) else next(iter(entry.items())) for entry in self.wrappers]


@dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    length: int = at_least(64, 2)  # T: the number of rows in a training window.
    train_ratio: float = at_least(512.0, 1e-3)  # The number of rows that are trained on for each action taken.
    prefill: int = at_least(0, 0)  # Rows per environment before the first update; at least length + 2 are collected.
    # The number of rows that each process keeps. A full replay drops its oldest chunk, which is at most a 64th of it.
    capacity: int = field(default=500_000, metadata={"fixed": True, "minimum": 1, "maximum": 1e9})
    on_disk: bool = False  # Keep the replay in memory-mapped files in the run's cache folder, instead of in memory.


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    episodes: int = within(10, 1, 100_000)  # The number of episodes in each evaluation.
    count: int | None = at_least(None, 1)  # Environments that play in parallel; null means env.count, but at least 10.
    seed: int = 0  # The seed from which the episodes' seeds are derived.
    greedy: bool = True  # Whether the actor takes its mode. The latent state is always sampled.
    max_actions: int = at_least(10_000, 1)  # Ends an episode of an environment that has no time limit, with a warning.
    open_loop: int = at_least(32, 0)  # The length of the report's open-loop prediction; 0 turns it off.


@dataclass(frozen=True, kw_only=True)
class TrainConfig(AgentConfig):
    """The settings of a training run: those of the agent, the environments, the replay and the evaluation."""

    # What the keys of a run's identity stand for, for the message that refuses to continue with other data.
    _identity_subjects = MappingProxyType({"env.spaces": "the environment's pair of spaces"})

    run: RunConfig = RunConfig(log_every=100, eval_every=2500, save_every=5000, best_metric="eval/mean_return")
    batch_size: int = at_least(16, 1)  # B: windows over all processes. They are sampled uniformly, across episodes.
    env: EnvConfig = EnvConfig()
    replay: ReplayConfig = ReplayConfig()
    eval: EvalConfig = EvalConfig()

    def __post_init__(self) -> None:
        needed = 2 * self.first_rows * self.env.instances
        require(self.replay.capacity >= needed, "replay.capacity", f"must be at least {needed} for these windows")
        skips_all = self.model.rep_loss == "dreamerpro" and self.loss.pro.skip >= self.replay.length
        require(not skips_all, "loss.pro.skip", "must be below replay.length")

    @property
    def first_rows(self) -> int:
        """The number of rows that each environment collects before the first update."""
        return max(self.replay.prefill, self.replay.length + 2)

    @property
    def eval_instances(self) -> int:
        return min(self.eval.episodes, self.eval.count or max(self.env.count, 10))

    @property
    def most_updates(self) -> int | None:
        """An upper bound on the updates that `env.steps` allows. It serves as `run.steps` for the progress bar."""
        return self.env.steps and math.ceil(self.env.steps / self.env.action_repeat / self.actions_per_update) + 2

    @property
    def actions_per_update(self) -> float:
        return self.batch_size * self.replay.length / self.replay.train_ratio


def train_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> TrainConfig:
    """Merge a preset, config files and overrides into the config that `train` would use.

    The length of a run is `run.steps` or `env.steps`, whichever was set last. If one source sets both, the run ends
    at the first that it reaches.

    Args:
        preset: The name of a preset, such as `cpu`.
        config: One or more YAML files, mappings or `TrainConfig`s. Later ones win.
        overrides: Final changes, such as `["env.id=Pendulum-v1"]` or `{"env.steps": 50_000}`.

    Returns:
        The validated config.

    Raises:
        UserError: If a key is unknown or a value is not allowed.

    Example:
        >>> train_config("cpu", overrides=["env.id=Pendulum-v1"]).env.id
        'Pendulum-v1'
    """
    layers: list[Any] = [*PRESETS.layers(preset, "train"), *as_list(config)]
    merged = load_config(TrainConfig, *layers, overrides=overrides)
    mappings = [read_yaml(layer) if isinstance(layer, str | os.PathLike) else to_dict(layer) for layer in layers]
    length_keys = [named_keys(source) & {"run.steps", "env.steps"} for source in [*mappings, overrides]]
    set_last = next(filter(None, reversed(length_keys)), None)
    if set_last == {"run.steps"}:
        return load_config(TrainConfig, merged, {"env.steps": None})
    if set_last == {"env.steps"} and merged.env.steps:
        return load_config(TrainConfig, merged, {"run.steps": merged.most_updates})
    return merged
