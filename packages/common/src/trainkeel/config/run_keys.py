"""The `run.` keys, which every package shares."""

from dataclasses import dataclass
from typing import Literal, Protocol

from trainkeel.config.schema import at_least, fixed


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The `run.` keys: how long to train, when to log, evaluate and save, and on which device."""

    steps: int = at_least(1000, 1)  # The number of training steps. Raising it extends a finished run.
    max_minutes: float | None = at_least(None, 0)  # The run saves and stops this long after each start.
    seed: int = fixed(0)  # All randomness follows from this seed and the step.
    log_every: int = at_least(50, 1)  # Steps between logged rows. A row holds the means over those steps.
    eval_every: int = at_least(500, 0)  # Steps between evaluations. 0 evaluates only at the end.
    # Steps between checkpoints. 0 saves only at the end, on a stop and for a new best.
    save_every: int = at_least(500, 0)
    save_in_background: bool = True  # Train on while a copy of the state is written. The copy takes host memory.
    keep: int = at_least(2, 1)  # How many of the newest checkpoints are kept, besides the best one.
    best_metric: str | None = None  # The metric that ranks checkpoints. With null, the last one counts as best.
    best_mode: Literal["auto", "min", "max"] = "auto"  # Which way is better. auto knows the package's own metrics.
    # The run ends after this many evaluations in a row without a better run.best_metric. 0 is never.
    patience: int = at_least(0, 0)
    init_from: str | None = None  # A run or an export whose weights a new run starts from.
    wandb: str | None = None  # Also log to this Weights & Biases PROJECT, or ENTITY/PROJECT.
    profile: int = at_least(0, 0)  # Trace this many steps after each start, and say where their time goes.
    device: str = "auto"  # The device, such as cpu, cuda, cuda:1 or mps.
    precision: Literal["auto", "fp32", "tf32", "bf16"] = "auto"  # auto is bf16 on a GPU that has it, else fp32.
    deterministic: bool = False  # Use only kernels that repeat bit for bit, as an exact resume on a GPU needs.
    compile: bool = False  # Compile torch models with torch.compile.
    strategy: Literal["ddp", "fsdp"] = "ddp"  # Each rank holds the whole model (ddp) or a shard of it (fsdp).


class HasRun(Protocol):
    """Any config that has a `run` section."""

    @property
    def run(self) -> RunConfig: ...


def as_count(value: float, total: int) -> int:
    """Convert a length that is given as a count or, if it is below 1, as a fraction of `total`."""
    return round(value * total if value < 1 else value)
