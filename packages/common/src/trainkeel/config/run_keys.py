"""The `run.` keys, which every package shares."""

from dataclasses import dataclass
from typing import Literal, Protocol

from trainkeel.config.schema import at_least, fixed


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    steps: int = at_least(1000, 1)
    max_minutes: float | None = at_least(None, 0)  # Of each start of the command; then it saves and stops.
    seed: int = fixed(0)
    log_every: int = at_least(50, 1)  # A row holds the means of the steps since the last.
    eval_every: int = at_least(500, 0)  # 0: only at the end.
    save_every: int = at_least(500, 0)  # 0: only at the end, on a stop and for a new best.
    save_in_background: bool = True  # Training goes on while a copy is written, which costs that much host memory.
    keep: int = at_least(2, 1)  # The newest checkpoints, besides the best.
    best_metric: str | None = None
    best_mode: Literal["auto", "min", "max"] = "auto"
    init_from: str | None = None  # A run or an export whose weights a new run starts from.
    wandb: str | None = None  # Also log to this Weights & Biases PROJECT, or ENTITY/PROJECT.
    device: str = "auto"  # cpu, cuda, cuda:1, mps, ...
    precision: Literal["auto", "fp32", "tf32", "bf16"] = "auto"  # auto is bf16 on a GPU that has it, else fp32.
    compile: bool = False
    strategy: Literal["ddp", "fsdp"] = "ddp"  # Each rank holds the whole model, or a shard of it.


class HasRun(Protocol):
    @property
    def run(self) -> RunConfig: ...


def as_count(value: float, total: int) -> int:
    """A length that is given as a count or, below 1, as a share of `total`."""
    return round(value * total if value < 1 else value)
