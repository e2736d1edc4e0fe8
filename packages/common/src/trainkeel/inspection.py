"""What a run folder holds, and whether it is whole."""

from pathlib import Path
from typing import Any

from trainkeel.checkpoints import Checkpoint, run_checkpoints
from trainkeel.errors import UserError
from trainkeel.files import PathLike
from trainkeel.sealed import MANIFEST


def inspect_run(path: PathLike) -> dict[str, Any]:
    """Verify every checkpoint of a run, or one checkpoint or export. `step` is where the run would continue."""
    path = Path(path)
    if not (path / "checkpoints").is_dir() and not (path / MANIFEST).is_file():
        raise UserError(f"{path} is not a run folder, a checkpoint or an export")
    store = run_checkpoints(path)
    best, rows = store.best(), []
    for checkpoint in store.all() if store.folder.is_dir() else [Checkpoint(path)]:
        damage = checkpoint.damage()
        rows.append(
            {
                "name": checkpoint.path.name,
                "step": checkpoint.step if store.folder.is_dir() else checkpoint.about.get("step"),
                "verified": damage is None,
                "problem": damage,
                "best": best is not None and best.path == checkpoint.path,
                "bytes": sum(file.stat().st_size for file in checkpoint.path.rglob("*") if file.is_file()),
                "parts": checkpoint.about.get("parts", []),
                "metrics": checkpoint.about.get("metrics", {}),
            }
        )
    step = max((row["step"] or 0 for row in rows if row["verified"]), default=0)
    metric = store.ranking[0] if store.ranking else None
    return {"path": str(path), "step": step, "best_metric": metric, "checkpoints": rows}


def describe(found: dict[str, Any]) -> str:
    lines = [f"{found['path']}: step {found['step']}" + ("" if found["checkpoints"] else ", no checkpoint yet")]
    for row in found["checkpoints"]:
        cells = [
            row["name"],
            f"{row['bytes'] / 1e6:.1f} MB",
            "verified" if row["verified"] else f"DAMAGED: {row['problem']}",
        ]
        if (value := row["metrics"].get(found["best_metric"])) is not None:
            cells.append(f"{found['best_metric']} {value:.5g}" + " (best)" * row["best"])
        lines.append("  " + "  ".join(cells))
    return "\n".join(lines)
