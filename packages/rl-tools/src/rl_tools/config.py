"""The config of a run. That of the agent itself is in models/config.py."""

import math
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal

from rl_tools.models.config import AgentConfig
from trainkeel.config import RunConfig, at_least, fixed, require, within


@dataclass(frozen=True, kw_only=True)
class EnvConfig:
    id: str = fixed("CartPole-v1")  # A Gymnasium id, module:Id-v0 or module:factory.
    # For gymnasium.make, or for the factory.
    kwargs: dict[str, Any] = field(default_factory=dict, metadata={"fixed": True})
    wrappers: tuple[Any, ...] = fixed(())  # Each module:Wrapper, or {module:Wrapper: {its keywords}}; inside first.
    # Copies of the environment in each rank.
    count: int = field(default=16, metadata={"fixed": True, "minimum": 1, "maximum": 4096})
    single: bool = fixed(False)  # There is only one, such as a robot: no copies, and no action is ever replayed.
    workers: int = at_least(0, 0)  # Processes that the environments are spread over; 0: none.
    # The longest that a step or a reset may take before the run saves and stops. It implies at least one worker.
    max_seconds: float | None = at_least(None, 0.001)
    steps: int | None = at_least(None, 1)  # The budget, in frames: actions × action_repeat.
    action_repeat: int = fixed(1, 1)  # The frames that an action is held for; their rewards add up.
    time_limit: int | None = fixed(None, 1)  # In frames. It replaces a registered limit.
    # The height and width that all images get; null: their own.
    image_size: tuple[int, int] | None = field(default=None, metadata={"fixed": True, "minimum": 2, "maximum": 4096})
    # Keys of `info`, with / for nesting, and what to log of each for an episode.
    log_info: dict[str, Literal["last", "sum", "mean", "max", "min"]] = field(default_factory=dict)
    replayable: bool | None = None  # Whether a seed and the actions give an episode again; null: as it says itself.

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
    length: int = at_least(64, 2)  # T: the rows of a window.
    train_ratio: float = at_least(512.0, 1e-3)  # Rows learnt from per action taken.
    prefill: int = at_least(0, 0)  # Rows of each environment before the first update; at least length + 2.
    # The rows that a rank keeps. A full ring drops its oldest chunk, a 64th of it or less.
    capacity: int = field(default=500_000, metadata={"fixed": True, "minimum": 1, "maximum": 1e9})
    on_disk: bool = False  # Map the ring into the run's cache folder, in place of memory.


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    episodes: int = within(10, 1, 100_000)  # Of each evaluation.
    count: int | None = at_least(None, 1)  # Environments that play side by side; null: env.count, but at least 10.
    seed: int = 0  # What their seeds derive from.
    greedy: bool = True  # The actor takes its mode. z is drawn in any case.
    max_actions: int = at_least(10_000, 1)  # Ends an episode of an environment that has no time limit, with a warning.
    open_loop: int = at_least(32, 0)  # Steps of the open-loop prediction in the report; 0: none.


@dataclass(frozen=True, kw_only=True)
class TrainConfig(AgentConfig):
    # What the keys of a run's identity stand for, for the message that refuses to continue with other data.
    _identity_subjects = MappingProxyType({"env.spaces": "the environment's pair of spaces"})

    run: RunConfig = RunConfig(log_every=100, eval_every=2500, save_every=5000, best_metric="eval/mean_return")
    batch_size: int = at_least(16, 1)  # B: windows over all ranks. They are drawn uniformly, and may cross episodes.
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
        """Of each environment, before the first update."""
        return max(self.replay.prefill, self.replay.length + 2)

    @property
    def eval_instances(self) -> int:
        return min(self.eval.episodes, self.eval.count or max(self.env.count, 10))

    @property
    def most_updates(self) -> int | None:
        """An upper bound on those that `env.steps` allows, as `run.steps` for the progress bar."""
        return self.env.steps and math.ceil(self.env.steps / self.env.action_repeat / self.actions_per_update) + 2

    @property
    def actions_per_update(self) -> float:
        return self.batch_size * self.replay.length / self.replay.train_ratio
