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
MEMBERS, MAX_MEMBERS = ("joint", "copula", "flow", "likelihood"), 32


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
    # Each parameter's support, by its name: [low, high], real, positive, unit, count or {categories: [a, b]}.
    support: dict[str, Any] = field(default_factory=dict)
    # Allow missing cells in x. Training keeps those of its rows, and hides this share of the others on average.
    missing: float | None = within(None, 0, 0.9)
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
class FlowConfig:
    """The coupling layers of the spline flow, which follow the trunk."""

    layers: int = within(4, 2, 64)  # The number of coupling layers.
    bins: int = within(8, 2, 64)  # The number of bins in each spline.
    width: int = within(64, 1, 8192)  # The width of each layer's two hidden layers.
    lr_factor: float = at_least(0.5, 0)  # The flow's learning rate, as a multiple of optimizer.lr.


@dataclass(frozen=True, kw_only=True)
class LikelihoodConfig:
    """The mixture q(x | θ) that `likelihood` stands for in model.ensemble."""

    # The ensemble's likelihoods take these sizes of the mixture in turn, so that validation can choose among them.
    components: tuple[int, ...] = within((1, 1, 4), 1, 256)
    weight_decay: tuple[float, ...] = at_least((0.1, 2.0, 0.2), 0)  # They take these weight decays in turn too.
    hidden: tuple[int, ...] = within((64, 64, 64, 64), 1, 8192)  # The layer widths of each network.
    pace: int = within(2, 1, 100)  # The updates of a single component in a step, as a multiple of optimizer.updates.

    def __post_init__(self) -> None:
        for key in ("components", "weight_decay"):
            require(bool(getattr(self, key)), key, "expected at least one value")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The density and the networks that give it."""

    # joint is one mixture on all of θ, copula is one for each parameter with a copula between them, and flow is a
    # spline flow. auto is joint, unless the family is native, or there is a count and a model.copula key is set.
    kind: Literal["auto", "joint", "copula", "flow"] = "auto"
    # Train these networks side by side, and let validation weigh them. Each is joint, copula, flow or likelihood.
    ensemble: tuple[str, ...] = ()
    screen: bool = False  # Ignore the columns of x in which tests find no trace of θ.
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
    flow: FlowConfig = FlowConfig()
    likelihood: LikelihoodConfig = LikelihoodConfig()

    def __post_init__(self) -> None:
        known = self.summary in (None, PYTHON_OBJECT, *BUILT_IN_SUMMARIES) or is_factory(str(self.summary))
        require(known, "summary", f"expected set, sequence, flat or module:factory, got {self.summary!r}")
        kinds = {self.kind, *self.ensemble}
        require(kinds <= {"auto", "copula"} or self.family == "gaussian", "family", "native needs model.kind=copula")
        for kind in self.ensemble:
            require(kind in MEMBERS, "ensemble", f"expected joint, copula, flow or likelihood, got {kind!r}")
        require(set(self.ensemble) != {"likelihood"}, "ensemble", "a likelihood needs a posterior network beside it")
        by_likelihood = self.copula.loss == "likelihood" or "copula" not in self.ensemble
        require(by_likelihood, "ensemble", "its networks are compared by likelihood, so copula.loss cannot be energy")
        require(len(self.ensemble) <= MAX_MEMBERS, "ensemble", f"the limit is {MAX_MEMBERS} networks")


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
class RoundsConfig:
    """Sequential inference, which spends the simulations on one observation."""

    observation: str | None = None  # A CSV or NPZ file with that observation. With null there is one round.
    count: int = within(3, 2, 100)  # The number of rounds, which share data.simulations equally.
    tail: float = within(1e-3, 1e-6, 0.1)  # The share of the posterior that the next round's region may leave out.
    # The most draws from the prior in search of one round's θ, or a twentieth as many if the prior gives one at a
    # time. If too few fall in the region, it is widened.
    candidates: int = within(5_000_000, 1, 10**9)
    workers: int = within(0, 0, 1024)  # The processes that simulate. With 0, the training process does.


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
    rounds: RoundsConfig = RoundsConfig()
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
