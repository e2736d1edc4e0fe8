"""Lists and verifies what a run folder holds."""

import math
from pathlib import Path
from typing import Any

from trainkeel.checkpoints.atomic_folder import MANIFEST
from trainkeel.checkpoints.checkpoint import Checkpoint, score
from trainkeel.checkpoints.manager import run_checkpoints
from trainkeel.checkpoints.read_locks import hold
from trainkeel.errors import UserError
from trainkeel.io.atomic import PathLike, refuse_url


def inspect_run(path: PathLike) -> dict[str, Any]:
    """Verify every checkpoint of a run, or a single checkpoint or export.

    Args:
        path: A run folder, a checkpoint or an export.

    Returns:
        The `path`, the `step` from which the run would continue, the `best_metric`, and a list of `checkpoints`. Each
        of those has `name`, `step`, `verified`, `problem`, `best`, `bytes`, `parts` and `metrics`.

    Raises:
        UserError: If the path is none of these.
    """
    path = Path(refuse_url(path))
    if not (path / "checkpoints").is_dir() and not (path / MANIFEST).is_file():
        raise UserError(f"{path} is not a run folder, a checkpoint or an export")
    store = run_checkpoints(path)
    is_run = store.folder.is_dir()
    rows: list[dict[str, Any]] = []
    # A run that is training may prune all that were listed, but only after it has saved another.
    while not rows and (listed := store.all() if is_run else [Checkpoint(path)]):
        rows = [row for checkpoint in listed if (row := _row(checkpoint.path, is_run))]
    ranked = [row for row in rows[::-1] if row["verified"] and score(row["metrics"], store.ranking) > -math.inf]
    if ranked:
        max(ranked, key=lambda row: score(row["metrics"], store.ranking))["best"] = True
    step = max((row["step"] or 0 for row in rows if row["verified"]), default=0)
    metric = store.ranking[0] if store.ranking else None
    return {"path": str(path), "step": step, "best_metric": metric, "checkpoints": rows}


def _row(path: Path, in_run: bool) -> dict[str, Any] | None:
    """Describe one checkpoint, or return None if it has just been pruned."""
    checkpoint = Checkpoint(path)
    if not hold(checkpoint, path):
        return None
    damage = checkpoint.damage()
    return {
        "name": path.name,
        "step": checkpoint.step if in_run else checkpoint.about.get("step"),
        "verified": damage is None,
        "problem": damage,
        "best": False,
        "bytes": sum(file.stat().st_size for file in path.rglob("*") if file.is_file()),
        "parts": checkpoint.about.get("parts", []),
        "metrics": checkpoint.about.get("metrics", {}),
    }


def describe(found: dict[str, Any]) -> str:
    """Format the result of `inspect_run` with one line for each checkpoint."""
    lines = [f"{found['path']}: step {found['step']}" + ("" if found["checkpoints"] else ", no checkpoint yet")]
    for row in found["checkpoints"]:
        verdict = "verified" if row["verified"] else f"DAMAGED: {row['problem']}"
        cells = [row["name"], f"{row['bytes'] / 1e6:.1f} MB", verdict]
        if (value := row["metrics"].get(found["best_metric"])) is not None:
            cells.append(f"{found['best_metric']} {value:.5g}" + " (best)" * row["best"])
        lines.append("  " + "  ".join(cells))
    return "\n".join(lines)
