"""Every key of `mdn-jax train`. The defaults are those of `fit`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trainkeel.config import at_least, fixed, require, within
from trainkeel.factories import is_factory
from trainkeel.run_config import RunConfig

BUILT_IN_SUMMARIES = ("set", "sequence", "flat")
OWN_MODULE = "module"  # What `model.summary` records for a Flax module that was passed in Python.


@dataclass(frozen=True)
class DataConfig:
    task: str | None = None  # A built-in task, or module:factory that returns a Task.
    task_kwargs: dict[str, Any] = field(default_factory=dict)
    simulations: int = within(10_000, 1, 10**8)  # How many of the task.
    chunk: int = within(100, 1, 10**6)  # Rows that are simulated and saved together.
    source: str | None = None  # In place of a task: a CSV or NPZ file, or a folder that `simulate` wrote.
    parameters: tuple[str, ...] = ()  # The columns that are θ; for an NPZ, their names.
    observations: tuple[str, ...] = ()  # Likewise for x. By default every other column.
    ignore: tuple[str, ...] = ()  # Columns to leave out of that default.
    support: dict[str, Any] = field(default_factory=dict)  # By name: [low, high], real, positive, unit or count.
    group: str | None = None  # In a table with a row per trial or time: the column that names the simulation.
    time: str | None = None  # And the column of times.
    decimal: Literal["auto", "point", "comma"] = "auto"
    eval_fraction: float = within(0.1, 0.001, 0.9)  # Held out to choose the weights; at most 10,000 rows.
    eval_source: str | None = None  # Simulations for the diagnostics, in place of fresh or held-out ones.

    @property
    def mark(self) -> Literal[".", ","] | None:
        return None if self.decimal == "auto" else "." if self.decimal == "point" else ","


@dataclass(frozen=True)
class CopulaConfig:
    components: int = within(8, 0, 256)  # 1 is the Gaussian copula, 0 independence.
    hidden: tuple[int, ...] = within((64, 64, 64), 1, 8192)
    loss: Literal["likelihood", "energy"] = "likelihood"
    draws: int = within(50, 2, 1000)  # Per row, for the energy score.
    share: float = within(0.5, 0.01, 0.99)  # Of run.steps.


@dataclass(frozen=True)
class ModelConfig:
    kind: Literal["auto", "joint", "copula"] = "auto"  # joint, unless there is a count or the family is native.
    family: Literal["gaussian", "native"] = "gaussian"  # After a log or probit; or Gamma, Beta, negative binomial.
    components: int | None = within(None, 1, 256)  # By default 20, and fewer for many parameters or a copula.
    hidden: tuple[int, ...] = within((64, 64, 64, 64), 1, 8192)
    residual: bool | None = None  # Model what a least-squares fit leaves. By default validation decides.
    constant_scales: bool = False  # The components' widths do not depend on x.
    summary: str | None = None  # For x with rows: set, sequence or flat. Or module:factory of a Flax module.
    summary_kwargs: dict[str, Any] = field(default_factory=dict)
    summary_width: int = within(32, 1, 8192)
    min_rows: int | None = at_least(None, 1)  # Train on shortened observations too. 1 for sets of one size.
    copula: CopulaConfig = CopulaConfig()

    def __post_init__(self) -> None:
        known = self.summary in (None, OWN_MODULE, *BUILT_IN_SUMMARIES) or is_factory(str(self.summary))
        require(known, "summary", f"expected set, sequence, flat or module:factory, got {self.summary!r}")
        require(self.kind != "joint" or self.family == "gaussian", "family", "native needs model.kind=copula")


@dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["muon", "adamw"] = fixed("muon")  # Muon is for the trunk's inner matrices; AdamW does the rest.
    lr: float = at_least(1e-2, 0)
    copula_lr: float | None = at_least(None, 0)  # By default lr.
    schedule: Literal["cosine", "constant"] = "cosine"  # Over each stage's share of run.steps.
    warmup: int = at_least(100, 0)  # Updates.
    weight_decay: float | None = at_least(None, 0)  # By default it grows with the dimensions, and falls with rows.
    clip: float = at_least(2.0, 1e-6)  # The gradient's norm.
    ema: float = within(0.99, 0, 0.99999)  # The moving average of the weights is what is validated and kept.
    batch_size: int = at_least(200, 1)  # Global; at most the training rows.
    copula_batch_size: int | None = at_least(None, 1)  # By default batch_size.
    updates: int | None = at_least(None, 1)  # Per step. By default one epoch, but from 10 to 500.
    patience: int = at_least(25, 0)  # Steps without a better validation loss that end a stage; 0: never.
    trial_steps: int = at_least(6, 1)  # Given to each side of model.residual before one is chosen.


@dataclass(frozen=True)
class EvalConfig:
    simulations: int = within(1000, 20, 100_000)
    draws: int = within(500, 20, 10_000)  # For each of them.
    c2st: bool = False  # It trains classifiers, which takes seconds to minutes.


@dataclass(frozen=True)
class TrainConfig:
    run: RunConfig = RunConfig(steps=150, log_every=1, eval_every=0, save_every=50)
    data: DataConfig = DataConfig()
    model: ModelConfig = fixed(ModelConfig())
    optimizer: OptimizerConfig = OptimizerConfig()
    eval: EvalConfig = EvalConfig()

    def __post_init__(self) -> None:
        require(self.run.precision != "bf16", "run.precision", "densities need float32; use fp32 or auto")
