"""How close a pruned search comes to the best of a full grid, and in how many steps. The runs stay in runs/bench."""

import shutil
from typing import Any

import trainkeel
from tools.bench.harness import RUNS, Row

LEARNING_RATES = [3e-4, 6e-4, 1.2e-3, 2.5e-3, 5e-3, 1e-2, 2e-2, 4e-2]
WIDTHS = [32, 48, 64, 96]
SHARED = [
    "run.steps=1000",
    "run.eval_every=100",
    "run.log_every=10",  # The steps that a trial has really taken are read from its log.
    "eval.samples=0",
    "model.decoder.dim=${model.encoder.dim}",
]
TRIALS, PARALLEL, SEARCH_SEEDS = 20, 2, 3


def _sweep(name: str, learning_rates: list[float] | str, **options: Any) -> tuple[dict[str, Any], int]:
    """Run a sweep afresh. Return its winner and all steps taken, with those between a verdict and the trial's stop."""
    out = RUNS / "sweep-search" / name
    shutil.rmtree(out, ignore_errors=True)
    vary = {"optimizer.lr": learning_rates, "model.encoder.dim": WIDTHS}
    results = trainkeel.sweep("tokenizer-train", out, preset="cpu", overrides=SHARED, vary=vary, **options)
    logs = [trainkeel.read_metrics(out / trial["run"]) for trial in results["trials"]]
    return results["best"], sum(rows[-1]["step"] for rows in logs if rows)


def _describe(best: dict[str, Any], steps: int) -> Row:
    settings = best["settings"]
    found = {"learning rate": settings["optimizer.lr"], "width": settings["model.encoder.dim"]}
    return found | {"PSNR": f"{best['value']:.2f}", "steps": steps}


def sweep_search() -> list[Row]:
    """Compare searches of the tokenizer's learning rate and width with the grid over the same bounds."""
    grid, grid_steps = _sweep("grid", LEARNING_RATES, workers=PARALLEL)
    rows = [{"case": f"Grid of {len(LEARNING_RATES) * len(WIDTHS)} trials", **_describe(grid, grid_steps)}]
    span = f"{LEARNING_RATES[0]}..{LEARNING_RATES[-1]}:log"
    for seed in range(SEARCH_SEEDS):
        best, steps = _sweep(
            f"search-{seed}", span, search=TRIALS, search_seed=seed, parallel=PARALLEL, workers=PARALLEL
        )
        quality = {"ratio": best["value"] / grid["value"], "target": 0.99}
        rows.append({"case": f"Search {seed}: its PSNR over the grid's", **_describe(best, steps), **quality})
        rows.append({"case": f"Search {seed}: the grid's steps over its own", "ratio": grid_steps / steps, "target": 3})
    return rows
