"""How close a pruned search comes to the best of a full grid, and in how many steps. The runs stay in runs/bench."""

import shutil
from itertools import accumulate
from typing import Any

import trainkeel
from tools.bench.harness import RUNS, Row
from trainkeel.io.text import read_json

LEARNING_RATES = [3e-4, 6e-4, 1.2e-3, 2.5e-3, 5e-3, 1e-2, 2e-2, 4e-2]
WIDTHS = [16, 32, 64]
SHARED = [
    "run.steps=250",
    "run.eval_every=50",
    "run.log_every=50",
    "batch_size=16",
    "data.workers=0",
    "eval.images=256",
    "eval.samples=0",
    "eval.shown=0",
    "model.decoder.dim=${model.encoder.dim}",
]
TRIALS, SEARCH_SEEDS = 12, 3  # The search has half as many trials as the grid, and pruning must save the rest.
CLOSE = 0.99


def _sweep(name: str, learning_rates: list[float] | str, **options: Any) -> tuple[dict[str, Any], list[int]]:
    """Run a sweep afresh. Return its results and each trial's steps, with those between a verdict and the stop."""
    out = RUNS / "sweep-search" / name
    shutil.rmtree(out, ignore_errors=True)
    vary = {"optimizer.lr": learning_rates, "model.encoder.dim": WIDTHS}
    results = trainkeel.sweep("tokenizer-train", out, preset="cpu", overrides=SHARED, vary=vary, **options)
    if failed := [trial for trial in results["trials"] if trial["status"] == "failed"]:
        raise RuntimeError(f"{out / failed[0]['run']} failed, so its steps are unknown: {failed[0]['error']}")
    return results, [read_json(out / trial["run"] / "results.json")["step"] for trial in results["trials"]]


def _describe(best: dict[str, Any], steps: int) -> Row:
    settings = best["settings"]
    found = {"learning rate": f"{settings['optimizer.lr']:.2g}", "width": settings["model.encoder.dim"]}
    return found | {"PSNR": f"{best['value']:.2f}", "steps": steps}


def sweep_search() -> list[Row]:
    """Compare searches of the tokenizer's learning rate and width with the grid over the same bounds."""
    grid, grid_steps = _sweep("grid", LEARNING_RATES)
    best = grid["best"]["value"]
    close = sum(trial["value"] >= CLOSE * best for trial in grid["trials"])
    case = f"Grid of {len(grid['trials'])} trials, {close} of them within 1% of the best"
    rows = [{"case": case, **_describe(grid["best"], sum(grid_steps))}]
    span = f"{LEARNING_RATES[0]}..{LEARNING_RATES[-1]}:log"
    for seed in range(SEARCH_SEEDS):
        search, steps = _sweep(f"search-{seed}", span, search=TRIALS, search_seed=seed, parallel=1)
        totals = zip(search["trials"], accumulate(steps), strict=True)
        reached = next((total for trial, total in totals if trial["value"] >= CLOSE * best), "never")
        found = _describe(search["best"], sum(steps)) | {"steps until within 1%": reached}
        quality = {"ratio": search["best"]["value"] / best, "target": CLOSE}
        rows.append({"case": f"Search {seed}: its PSNR over the grid's", **found, **quality})
        saving = {"ratio": sum(grid_steps) / sum(steps), "target": 3}
        rows.append({"case": f"Search {seed}: the grid's steps over its own", **saving})
    return rows
