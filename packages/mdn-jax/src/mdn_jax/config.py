"""The config keys of `train` and `simulate`, and how they are loaded. The defaults are also those of `fit`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trainkeel.commands import PYTHON_OBJECT, is_factory
from trainkeel.config import (
    Overrides,
    Presets,
    RunConfig,
    Sources,
    as_list,
    at_least,
    fixed,
    load_config,
    require,
    within,
)

PRESETS = Presets(Path(__file__).with_name("presets"))
BUILT_IN_SUMMARIES = ("set", "sequence", "flat")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Where the simulations come from."""

    task: str | None = None  # A built-in task, or a module:factory that returns a Task.
    task_kwargs: dict[str, Any] = field(default_factory=dict)  # Keyword arguments for that factory.
    simulations: int = within(10_000, 1, 10**8)  # The number of rows to simulate.
    chunk: int = within(100, 1, 10**6)  # The number of rows that are simulated and saved together.
    # The longest that one row may take to simulate; a slower one counts as failed. It implies a worker process.
    max_seconds: float | None = within(None, 0.001, 10**7)
    source: str | None = None  # A CSV or NPZ file, or a folder that `simulate` wrote. It replaces a preset's task.
    parameters: tuple[str, ...] = ()  # The columns that are θ. For an NPZ file, the names to give them.
    observations: tuple[str, ...] = ()  # The columns that are x. By default all other columns are.
    ignore: tuple[str, ...] = ()  # Columns to leave out of that default.
    # Each parameter's support, by its name: [low, high], real, positive, unit or count.
    support: dict[str, Any] = field(default_factory=dict)
    group: str | None = None  # In a table with a row per trial or time, the column that names the simulation.
    time: str | None = None  # In such a table, the column of times.
    decimal: Literal["auto", "point", "comma"] = "auto"  # A CSV's decimal mark. auto takes the one that a cell proves.
    # The share of rows that is held out to choose the weights, up to 10,000 rows.
    eval_fraction: float = within(0.1, 0.001, 0.9)
    eval_source: str | None = None  # Simulations for the diagnostics, in place of fresh or held-out ones.


@dataclass(frozen=True, kw_only=True)
class CopulaConfig:
    """The second stage of the copula model, which learns the dependence between parameters."""

    components: int = within(8, 0, 256)  # The size of its mixture. 1 gives the Gaussian copula, and 0 independence.
    hidden: tuple[int, ...] = within((64, 64, 64), 1, 8192)  # The layer widths of the copula's network.
    loss: Literal["likelihood", "energy"] = "likelihood"  # Train the copula by its likelihood or by the energy score.
    draws: int = within(50, 2, 1000)  # The draws per row that estimate the energy score.
    share: float = within(0.5, 0.01, 0.99)  # The copula's share of run.steps.


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The density and the networks that give it."""

    # joint is one mixture on all of θ, and copula is one for each parameter with a copula between them. auto is joint,
    # unless there is a count or the family is native.
    kind: Literal["auto", "joint", "copula"] = "auto"
    # gaussian uses Gaussians after a log or probit. native uses Gamma, Beta and negative binomial, and needs a copula.
    family: Literal["gaussian", "native"] = "gaussian"
    # The size of the mixture. null gives 20 for up to 3 parameters, 10 for up to 8, else 5, and 8 under a copula.
    components: int | None = within(None, 1, 256)
    hidden: tuple[int, ...] = within((64, 64, 64, 64), 1, 8192)  # The layer widths of the trunk.
    residual: bool | None = None  # Model the residual of a least-squares fit. With null, two short trials decide.
    constant_scales: bool = False  # Make the components' widths independent of x.
    summary: str | None = None  # How to read x with rows: set, sequence, flat, or a module:factory of a Flax module.
    summary_kwargs: dict[str, Any] = field(default_factory=dict)  # Keyword arguments for that factory.
    summary_width: int = within(32, 1, 8192)  # The width of the set and sequence summaries.
    # Also train on observations that are shortened to as few rows as this. It defaults to 1 for sets of one size.
    min_rows: int | None = at_least(None, 1)
    copula: CopulaConfig = CopulaConfig()

    def __post_init__(self) -> None:
        known = self.summary in (None, PYTHON_OBJECT, *BUILT_IN_SUMMARIES) or is_factory(str(self.summary))
        require(known, "summary", f"expected set, sequence, flat or module:factory, got {self.summary!r}")
        require(self.kind != "joint" or self.family == "gaussian", "family", "native needs model.kind=copula")


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """The optimizer, its schedule, and when a stage ends."""

    name: Literal["muon", "adamw"] = fixed("muon")  # Muon trains the trunk's inner matrices, and AdamW the rest.
    lr: float = at_least(1e-2, 0)  # The learning rate after each stage's warm-up.
    copula_lr: float | None = at_least(None, 0)  # The learning rate of the copula's stage. null uses lr.
    schedule: Literal["cosine", "constant"] = "cosine"  # It runs over each stage's share of run.steps.
    warmup: float = at_least(100.0, 0)  # Each stage's warm-up, in updates or, below 1, as a share of them.
    # null gives 0.012 d · max(d, half the numbers in x) · √(9000 / training rows) for d parameters, at most 0.5.
    weight_decay: float | None = at_least(None, 0)
    # The largest norm of the gradient; 0 is no limit. An update whose gradient overflows is logged as skipped_updates.
    clip: float = at_least(2.0, 0)
    # The half-life, in updates, of the EMA weights, which are validated and kept. 0 keeps the last weights.
    ema_half_life: float = within(69.0, 0, 1e5)
    updates: int | None = at_least(None, 1)  # The updates in each step. null gives one epoch, but from 10 to 500.
    patience: int = at_least(25, 0)  # A stage ends after this many steps without a better validation loss; 0 is never.
    trial_steps: int = at_least(6, 1)  # The length of each of the two trials that decide model.residual.


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    """The calibration tests."""

    simulations: int = within(1000, 20, 100_000)  # The largest number of simulations to test on.
    draws: int = within(500, 20, 10_000)  # The number of posterior draws for each of them.
    c2st: bool = False  # Add the classifier two-sample test, which takes seconds to minutes.


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """All keys of `train` and `simulate`."""

    run: RunConfig = RunConfig(steps=150, log_every=1, eval_every=0, save_every=50)
    batch_size: int = at_least(200, 1)  # The batch size over all devices. It is capped at the number of training rows.
    copula_batch_size: int | None = at_least(None, 1)  # The batch size of the copula's stage. null uses batch_size.
    data: DataConfig = DataConfig()
    model: ModelConfig = fixed(ModelConfig())
    optimizer: OptimizerConfig = OptimizerConfig()
    eval: EvalConfig = EvalConfig()

    def __post_init__(self) -> None:
        require(self.run.precision in ("auto", "fp32"), "run.precision", "densities need float32; use fp32 or auto")


def train_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> TrainConfig:
    """Build the config of `train` and `simulate`.

    Args:
        preset: The name of a preset to start from.
        config: One or more YAML files, mappings or `TrainConfig`s. Later ones win.
        overrides: Single keys, which win over the rest, such as `["run.steps=100"]` or `{"run.steps": 100}`.

    Returns:
        The checked config.

    Raises:
        UserError: If a key is unknown or a value is invalid.

    Example:
        >>> config = train_config("demo", overrides=["run.steps=100"])
        >>> config.data.task, config.run.steps
        ('two_moons', 100)
    """
    layers: list[Any] = [vars(source) if isinstance(source, TrainConfig) else source for source in as_list(config)]
    own = load_config(TrainConfig, *layers, overrides=overrides).data
    if own.source and not own.task:  # The user's data replaces a preset's task.
        layers.insert(0, {"data.task": None})
    return load_config(TrainConfig, *PRESETS.layers(preset, "train"), *layers, overrides=overrides)
