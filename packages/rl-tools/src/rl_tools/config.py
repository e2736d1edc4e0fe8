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
    refuse_idle,
    require,
    to_dict,
    within,
)

PRESETS = Presets(Path(__file__).with_name("presets"))
# The keys that only one kind of agent reads, and those that only matter while a run collects.
CONTROL_KEYS = ("loss.imagined_share", "loss.target_entropy", "loss.target_entropy_share")
DREAMER_KEYS = (
    *(f"model.{key}" for key in ("rep_loss", "deter", "hidden", "stoch", "discrete", "depth", "blocks", "unimix")),
    *(f"model.{key}" for key in ("dyn_layers", "obs_layers", "img_layers", "decoder", "reward", "cont")),
    *(f"model.{key}" for key in ("encoder.layers", "encoder.units", "actor.min_std", "actor.max_std")),
    *(f"model.{key}" for key in ("critic.bins", "critic.limit", "prototypes", "prototype_dim")),
    *(f"loss.{key}" for key in ("kl_free", "lamb", "entropy", "barlow_lambda", "pro")),
    *(f"loss.scales.{key}" for key in ("rep", "recon", "barlow", "infonce", "swav", "temp", "norm", "repval")),
    "cuda_graph",
)
COLLECTION_KEYS = (
    "env.steps",
    "data.share",
    *(f"replay.{key}" for key in ("train_ratio", "prefill", "capacity", "on_disk")),
)


@dataclass(frozen=True, kw_only=True)
class EnvConfig:
    # A Gymnasium id, module:Id-v0 or module:factory. An offline run has none, unless you set one for its evaluation.
    id: str | None = fixed("CartPole-v1")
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
    action_masks: bool = True  # Whether a new agent obeys an `action_mask` in the observation or in `info`.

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
class DataConfig:
    # Logged episodes: an .npz file, a folder or a pattern of them, a Minari data set, or a run with its replay.
    source: str | None = None
    offline: bool = fixed(False)  # Learn from the logged episodes alone, instead of taking them as demonstrations.
    share: float = within(0.25, 0, 1)  # The share of each batch that comes from the demonstrations.


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    episodes: int = within(10, 1, 100_000)  # The number of episodes in each evaluation.
    count: int | None = at_least(None, 1)  # Environments that play in parallel; null means env.count, but at least 10.
    seed: int = 0  # The seed from which the episodes' seeds are derived.
    greedy: bool = True  # Whether the actor takes its mode. The latent state is still sampled.
    deterministic: bool = False  # Whether the actor and the latent state both take their modes, as an ONNX export does.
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
    data: DataConfig = DataConfig()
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
    mappings = [_as_mapping(layer) for layer in layers]
    named = user_keys(config, overrides)
    _refuse_idle_keys(merged, named_keys(overrides))
    if merged.data.offline and not any(f"{key}.".startswith(("env.id.", "env.kwargs.")) for key in named):
        merged = load_config(TrainConfig, merged, {"env.id": None, "env.kwargs": {}})
    length_keys = [named_keys(source) & {"run.steps", "env.steps"} for source in [*mappings, overrides]]
    set_last = next(filter(None, reversed(length_keys)), None)
    if set_last == {"run.steps"}:
        return load_config(TrainConfig, merged, {"env.steps": None})
    if set_last == {"env.steps"} and merged.env.steps:
        return load_config(TrainConfig, merged, {"run.steps": merged.most_updates})
    return merged


def user_keys(config: Sources, overrides: Overrides) -> set[str]:
    """Return the keys that the user's own configs and overrides set, as opposed to a preset."""
    return {key for source in [*map(_as_mapping, as_list(config)), overrides] for key in named_keys(source)}


def _as_mapping(layer: Any) -> Any:
    return read_yaml(layer) if isinstance(layer, str | os.PathLike) else to_dict(layer)


def _refuse_idle_keys(config: TrainConfig, named: set[str]) -> None:
    if config.model.kind == "control":
        refuse_idle(named, DREAMER_KEYS, "with model.kind=control")
    else:
        refuse_idle(named, CONTROL_KEYS, "with model.kind=dreamer")
    if config.data.offline:
        refuse_idle(named, COLLECTION_KEYS, "with data.offline, which collects nothing; its length is run.steps")
