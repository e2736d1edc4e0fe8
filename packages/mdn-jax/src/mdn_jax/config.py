"""Every key of `mdn-jax train`. The defaults are those of `fit`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trainkeel.commands import PYTHON_OBJECT, is_factory
from trainkeel.config import RunConfig, at_least, fixed, require, within

BUILT_IN_SUMMARIES = ("set", "sequence", "flat")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    task: str | None = None  # A built-in task, or module:factory that returns a Task.
    task_kwargs: dict[str, Any] = field(default_factory=dict)  # Keyword arguments for that factory.
    simulations: int = within(10_000, 1, 10**8)  # The rows to simulate of the task.
    chunk: int = within(100, 1, 10**6)  # Rows that are simulated and saved together.
    # The longest that one row may take to simulate; a slower one counts as failed. It implies a worker process.
    max_seconds: float | None = within(None, 0.001, 10**7)
    source: str | None = None  # A CSV or NPZ file, or a folder that `simulate` wrote. It replaces a preset's task.
    parameters: tuple[str, ...] = ()  # The columns that are θ; for an NPZ, their names.
    observations: tuple[str, ...] = ()  # The columns that are x. By default every other column.
    ignore: tuple[str, ...] = ()  # Columns to leave out of that default.
    support: dict[str, Any] = field(default_factory=dict)  # By name: [low, high], real, positive, unit or count.
    group: str | None = None  # In a table with a row per trial or time: the column that names the simulation.
    time: str | None = None  # In such a table: the column of times.
    decimal: Literal["auto", "point", "comma"] = "auto"  # A CSV's decimal mark. auto: the one that some cell proves.
    eval_fraction: float = within(0.1, 0.001, 0.9)  # Held out to choose the weights; at most 10,000 rows.
    eval_source: str | None = None  # Simulations for the diagnostics, in place of fresh or held-out ones.

    @property
    def mark(self) -> Literal[".", ","] | None:
        return None if self.decimal == "auto" else "." if self.decimal == "point" else ","


@dataclass(frozen=True, kw_only=True)
class CopulaConfig:
    components: int = within(8, 0, 256)  # 1 is the Gaussian copula, 0 independence.
    hidden: tuple[int, ...] = within((64, 64, 64), 1, 8192)  # The widths of the copula's network.
    loss: Literal["likelihood", "energy"] = "likelihood"  # What trains the copula: its likelihood, or the energy score.
    draws: int = within(50, 2, 1000)  # Per row, for the energy score.
    share: float = within(0.5, 0.01, 0.99)  # The copula's share of run.steps.


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    # One mixture on all of θ, or one for each parameter and a copula. auto: joint, unless there is a count or the
    # family is native.
    kind: Literal["auto", "joint", "copula"] = "auto"
    # Gaussians after a log or probit; or native: Gamma, Beta and negative binomial, for a copula.
    family: Literal["gaussian", "native"] = "gaussian"
    # Of the mixture. null: 20 up to 3 parameters, 10 up to 8, else 5; 8 under a copula.
    components: int | None = within(None, 1, 256)
    hidden: tuple[int, ...] = within((64, 64, 64, 64), 1, 8192)  # The trunk's widths.
    residual: bool | None = None  # Model what a least-squares fit leaves. null: two short trials decide.
    constant_scales: bool = False  # The components' widths do not depend on x.
    summary: str | None = None  # For x with rows: set, sequence or flat. Or module:factory of a Flax module.
    summary_kwargs: dict[str, Any] = field(default_factory=dict)  # Keyword arguments for that factory.
    summary_width: int = within(32, 1, 8192)  # The width of the summaries set and sequence.
    min_rows: int | None = at_least(None, 1)  # Train on shortened observations too. 1 for sets of one size.
    copula: CopulaConfig = CopulaConfig()

    def __post_init__(self) -> None:
        known = self.summary in (None, PYTHON_OBJECT, *BUILT_IN_SUMMARIES) or is_factory(str(self.summary))
        require(known, "summary", f"expected set, sequence, flat or module:factory, got {self.summary!r}")
        require(self.kind != "joint" or self.family == "gaussian", "family", "native needs model.kind=copula")


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    name: Literal["muon", "adamw"] = fixed("muon")  # Muon is for the trunk's inner matrices; AdamW does the rest.
    lr: float = at_least(1e-2, 0)  # The rate after each stage's warm-up.
    copula_lr: float | None = at_least(None, 0)  # The rate of the copula's stage; null: lr.
    schedule: Literal["cosine", "constant"] = "cosine"  # Over each stage's share of run.steps.
    warmup: float = at_least(100.0, 0)  # In each stage: updates or, below 1, a share of them.
    # null: 0.012 d · max(d, half the numbers in x) · √(9000 / training rows) for d parameters, at most 0.5.
    weight_decay: float | None = at_least(None, 0)
    # The largest norm of the gradient; 0 is no limit. An update whose gradient overflows is logged as skipped_updates.
    clip: float = at_least(2.0, 0)
    # In updates, of the weights' moving average, which is what is validated and kept; 0 keeps the last weights.
    ema_half_life: float = within(69.0, 0, 1e5)
    updates: int | None = at_least(None, 1)  # In each step. null: one epoch, but from 10 to 500.
    patience: int = at_least(25, 0)  # Steps without a better validation loss that end a stage; 0: never.
    trial_steps: int = at_least(6, 1)  # Steps given to each side of model.residual before one is chosen.


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    simulations: int = within(1000, 20, 100_000)  # The most that the diagnostics judge.
    draws: int = within(500, 20, 10_000)  # From the posterior of each of them.
    c2st: bool = False  # Add the classifier two-sample test, which takes seconds to minutes.


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    run: RunConfig = RunConfig(steps=150, log_every=1, eval_every=0, save_every=50)
    batch_size: int = at_least(200, 1)  # Over all devices; at most the training rows.
    copula_batch_size: int | None = at_least(None, 1)  # Of the copula's stage; null: batch_size.
    data: DataConfig = DataConfig()
    model: ModelConfig = fixed(ModelConfig())
    optimizer: OptimizerConfig = OptimizerConfig()
    eval: EvalConfig = EvalConfig()

    def __post_init__(self) -> None:
        require(self.run.precision in ("auto", "fp32"), "run.precision", "densities need float32; use fp32 or auto")
