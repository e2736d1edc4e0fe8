"""Each torch trainer's step with `run.compile=true` and without."""

import os
import tempfile

import torch

from tools.bench.harness import Row, Work, race, timed
from tools.bench.trainers import TORCH, ready, stepper

SETTLING = 16  # Steps in which other shapes may still be compiled.


def _several(step: Work, count: int) -> Work:
    return lambda: [step() for _ in range(count)]


def compiled_step(name: str, size: str) -> Row:
    torch.compiler.reset()
    count, settling = (5, SETTLING) if size == "cpu" else (1, 2)
    with ready(name, size) as plain, ready(name, size, {"run.compile": True}) as compiled:
        theirs, ours = stepper(plain), stepper(compiled)
        compiling = timed(_several(ours, settling)) - timed(_several(theirs, settling))
        times = race(_several(ours, count), _several(theirs, count), repeats=7, per=count)
    return {"case": f"{name}, {size}", "peer": "eager", **times, "compiling, s": round(compiling)}


def compiled_steps() -> list[Row]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # As on a machine that has compiled nothing yet.
        return [compiled_step(name, "cpu") for name in TORCH]
