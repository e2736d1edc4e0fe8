"""Estimate the memory that each published preset needs on a GPU, for docs/memory.md. It needs no GPU."""

import argparse
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch

from tools.bench import memory_cases as cases
from tools.bench.harness import Row, Work, peak_megabytes
from tools.bench.memory_cases import GPUS
from tools.bench.memory_count import Case, Saved, saved_for_backward, without_data
from tools.bench.tables import markdown

Build = Callable[[], Case]
GB, ROOM = 1e9, 80e9
# Presets that differ only in the other stage, or only in their data and schedule, have one row.
TOKENIZERS = ("1d", "2d", "prologue-b-b", "prologue-l-b", "prologue-onestage", "prologue-post")
PRIORS = (*TOKENIZERS[:2], *(f"prologue-{a}-{b}" for a in "bl" for b in ("b", "l", "xl")), "prologue-post")
LSGM = ("mnist", "omniglot", "cifar10-fid", "cifar10-nll", "celeba256", "celeba256-qualitative")
TABLES: dict[str, dict[str, Build]] = {
    "tokenizer": {name: partial(cases.tokenizer, name) for name in TOKENIZERS},
    "token-prior": {name: partial(cases.token_prior, name) for name in PRIORS},
    "vae": {name: partial(cases.vae, name) for name in LSGM},
    "score-prior": {name: partial(cases.score_prior, name) for name in (*LSGM, "celeba256-qualitative-prior")},
    "flux": {f"cld, layers of {n}× the canvas": partial(cases.flux, "cld", n) for n in (1, 6)},
    "agent": {name: partial(cases.agent, name) for name in (*cases.CONTINUOUS, *cases.DISCRETE)},
}

_FP32: dict[str, Any] = {"run.precision": "fp32"}
_SHALLOW = {"model.encoder.layers": 1, "model.decoder.layers": 1}
# A trainer that a CPU can step, and its batch.
CHECKS: dict[str, tuple[Build, int]] = {
    "2d prior, 6 layers of width 384": (
        partial(cases.token_prior, "2d", _SHALLOW, _FP32 | {"model": {"layers": 6, "dim": 384, "heads": 6}}),
        8,
    ),
    "mnist VAE": (partial(cases.vae, "mnist", _FP32), 16),
}


def _saved(case: Case, count: int) -> Saved:
    return saved_for_backward(partial(case.passes, count), case.weights)


def estimate(build: Build) -> Row:
    with without_data():
        case = build()
        share, state = case.batch_size // GPUS, case.state_bytes()
        saved = _saved(case, chunk := share // case.accumulation)
        fsdp = case.state_bytes(GPUS) / GB if case.sharded else None
    each, fixed = saved.activations / chunk, state + saved.weight_copies
    totals = {n: fixed + each * share / n for n in range(case.accumulation, share + 1) if share % n == 0}
    fitting = next((f"{n}: {total / GB:.3g} GB" for n, total in totals.items() if total <= ROOM), "none")
    averages = {id(p) for updater in case.updaters if updater.ema for p in updater.ema.average.parameters()}
    parameters = {id(p): p.numel() for module in case.modules for p in module.parameters() if id(p) not in averages}
    return {
        "parameters, M": sum(parameters.values()) / 1e6,
        "trained, M": sum(p.numel() for updater in case.updaters for p in updater.parameters) / 1e6,
        "state, ddp": state / GB,
        "state, fsdp": fsdp,
        "weight copies": saved.weight_copies / GB,
        "per example": each / GB,
        "examples": chunk,
        "total": totals[case.accumulation] / GB,
        "accumulation to fit": fitting if totals[case.accumulation] > ROOM else None,
    } | case.notes


def _rows(table: str) -> Iterator[Row]:
    return ({"preset": preset} | estimate(build) for preset, build in TABLES[table].items())


def memory() -> list[Row]:
    """Return every preset's estimate, in GB on each of 8 GPUs."""
    return [{"case": table} | row for table in TABLES for row in _rows(table)]


def _real_steps(name: str) -> Work:
    build, count = CHECKS[name]

    def steps(*counts: int) -> None:
        case = build()
        for examples in counts:
            case.passes(examples)
            for updater in case.updaters:
                updater.apply(1, torch.ones(()))

    steps(1)  # This loads the code that a first step needs, which should not count.
    gc.collect()  # If that trainer were freed during the measurement, it would hide a part of the next.
    return partial(steps, 1, count)  # The first step creates the optimizer's state.


def memory_check() -> list[Row]:
    """Compare the estimate for a CPU with the resident memory that building and stepping the trainer adds."""
    rows = []
    for name, (build, count) in CHECKS.items():
        with without_data(like_cuda=False):
            case = build()
            estimated = (case.state_bytes() + sum(_saved(case, count))) / 1e6
        # glibc then returns what is freed, so that the peak is that of the tensors and not of its heap.
        with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="16384"):
            measured = peak_megabytes(partial(_real_steps, name))
        row = {"case": name, "examples": count, "estimated, MB": estimated, "measured, MB": measured}
        rows.append(row | {"error": f"{estimated / measured - 1:+.0%}" if measured else None})
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    known = [*TABLES, "check"]
    parser = argparse.ArgumentParser(prog="python -m tools.bench.memory", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}; by default all")
    names = parser.parse_args(argv).names or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown table {unknown[0]}")
    for name in names:
        print(f"\n{name}\n\n{markdown(memory_check() if name == 'check' else list(_rows(name)))}", flush=True)


if __name__ == "__main__":
    main()
