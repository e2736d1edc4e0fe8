"""The folder that `simulate` writes: a description, and chunks of rows.

Each chunk is either complete or absent, so any number of jobs can fill one folder.
"""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mdn_jax.data import proposals
from mdn_jax.data.rows import Rows
from mdn_jax.data.tasks import Outcome, concatenate_observations, stack_observations
from trainkeel.errors import UserError
from trainkeel.io import TEMPORARY, atomic_file, read_json, read_npz, write_json

log = logging.getLogger(__name__)
DESCRIPTION, FORMAT, VERSION = "simulations.json", "mdn-jax-simulations", 1
SAME = ("task", "task_kwargs", "seed", "chunk")  # These decide a row's values, so a folder keeps them.
FIELDS: dict[str, type] = {"simulations": int, "parameters": list, "support": list}
FIELDS |= dict.fromkeys((*SAME, "observations", "summary"), object)
Arrays = dict[str, Any]  # The arrays of one chunk, by their names in its file.


def read_description(folder: Path) -> dict[str, Any]:
    """Return the checked content of the folder's simulations.json."""
    path = folder / DESCRIPTION
    found = read_json(path) if path.is_file() else None
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise UserError(f"{folder} is not a folder that `mdn-jax simulate` wrote")
    if isinstance(version := found.get("version"), int) and version > VERSION:
        raise UserError(f"{folder} has format version {version}; this mdn-jax reads up to {VERSION}")
    for key, kind in FIELDS.items():
        if key not in found or not isinstance(found[key], kind):
            raise UserError(f"{path} is damaged: {key} is missing or of the wrong kind")
    if len(found["parameters"]) != len(found["support"]) or not all(isinstance(x, str) for x in found["parameters"]):
        raise UserError(f"{path} is damaged: expected a name and a support for each parameter")
    return found


def claim(folder: Path, new: dict[str, Any], check_simulator: Callable[[], None]) -> None:
    """Start a folder with the description `new`, or check that it continues the folder.

    `check_simulator` runs last, because it is the slowest check.
    """
    if (folder / DESCRIPTION).exists():
        old = read_description(folder)
        for key in SAME:
            if old[key] != new[key]:
                raise UserError(f"{folder} was simulated with {key} {old[key]}, not {new[key]}; choose another --out")
        if finished_chunks(folder):  # Until a chunk is saved, the user may still correct the task.
            _check_same_task(folder, old, new)
            check_simulator()
            old = read_description(folder)  # That may have taken long, and another job may have asked for more.
            new = new | {"code": old.get("code") or new["code"]}
        new = new | {"simulations": max(old["simulations"], new["simulations"])}
    elif any(not path.name.startswith((TEMPORARY, DESCRIPTION, proposals.FILE)) for path in folder.glob("*")):
        raise UserError(f"{folder} is not empty and holds no simulations; choose another --out")
    write_json(folder / DESCRIPTION, {"format": FORMAT, "version": VERSION, **new})


def _check_same_task(folder: Path, old: dict[str, Any], new: dict[str, Any]) -> None:
    """Compare two tasks by content. A named one may have been edited, and one given in Python has no name."""
    changed = [key for key in ("parameters", "support", "observations", "summary") if old[key] != new[key]]
    if changed or not np.allclose(old.get("first_theta", new["first_theta"]), new["first_theta"], rtol=1e-5, atol=0):
        what = changed[0] if changed else "prior"
        raise UserError(f"{folder} was simulated by a task that differs in its {what}; choose another --out")


def finished_chunks(folder: Path) -> dict[int, range]:
    """Return each saved chunk's rows, by its first row. If a chunk was extended, the longer version counts."""
    names = (re.fullmatch(r"rows_(\d+)_(\d+)\.npz", path.name) for path in sorted(folder.glob("chunks/rows_*.npz")))
    return {int(name[1]): range(int(name[1]), int(name[2])) for name in names if name}


def chunk_path(folder: Path, rows: range) -> Path:
    return folder / "chunks" / f"rows_{rows.start:09d}_{rows.stop:09d}.npz"


def pack(rows: range, outcomes: Sequence[Outcome], summary: str | None) -> Arrays:
    """Return a chunk's arrays, with the rows that succeeded apart from those that failed."""
    good = [(row, outcome) for row, outcome in zip(rows, outcomes, strict=True) if outcome.error is None]
    bad = [(row, outcome) for row, outcome in zip(rows, outcomes, strict=True) if outcome.error is not None]
    if len({outcome.theta.shape for outcome in outcomes}) > 1:
        raise UserError("the task's prior must always return the same number of parameters")
    arrays: Arrays = {}
    for prefix, part in (("", good), ("failed_", bad)):
        arrays[f"{prefix}rows"] = np.array([row for row, _ in part], int)
        arrays[f"{prefix}theta"] = np.array([outcome.theta for _, outcome in part]).reshape(-1, len(outcomes[0].theta))
    arrays["errors"] = np.array([outcome.error for _, outcome in bad], str)
    if good:
        x = stack_observations([outcome.x for _, outcome in good], summary)
        arrays |= {"x": x.values, "mask": x.mask, "times": x.times} if isinstance(x, Rows) else {"x": x}
    return {name: array for name, array in arrays.items() if array is not None}


def write_chunk(folder: Path, rows: range, arrays: Arrays) -> None:
    with atomic_file(chunk_path(folder, rows)) as file:
        np.savez(file, **arrays)


def read_chunks(folder: Path, observations: bool = True) -> Iterator[Arrays]:
    """Yield the arrays of each saved chunk, in the order of their rows."""
    required = ("rows", "theta", "failed_rows", "failed_theta", "errors")
    optional = ("x", "mask", "times") if observations else ()
    return (read_npz(chunk_path(folder, rows), required, optional) for rows in finished_chunks(folder).values())


def failures(chunks: Sequence[Arrays]) -> list[dict[str, Any]]:
    """Return the row number, parameters and error of each failed simulation."""
    columns = ((chunk["failed_rows"], chunk["failed_theta"], chunk["errors"]) for chunk in chunks)
    found = (entry for parts in columns for entry in zip(*parts, strict=True))
    return [{"row": int(row), "theta": theta.tolist(), "error": str(error)} for row, theta, error in found]


def observation_of(arrays: Arrays) -> Any:
    """Return the x of a chunk or an NPZ file, as `Rows` if it has a mask or times."""
    has_rows = "mask" in arrays or "times" in arrays
    return Rows(arrays["x"], arrays.get("mask"), arrays.get("times")) if has_rows else arrays["x"]


def join(chunks: Sequence[Arrays], origin: str) -> tuple[Any, Any, Any]:
    """Return θ, x and the row numbers of all simulations that succeeded. Messages name them as `origin`."""
    good, failed = [chunk for chunk in chunks if "x" in chunk], failures(chunks)
    first = f"; row {failed[0]['row']}: {failed[0]['error']}" if failed else ""
    if not good:
        raise UserError(f"{origin}: no simulation has succeeded{first}")
    if failed:
        log.warning("%s: left out %d simulations that failed%s", origin, len(failed), first)
    x = concatenate_observations([observation_of(chunk) for chunk in good], f"{origin}: x has")
    return np.concatenate([chunk["theta"] for chunk in good]), x, np.concatenate([chunk["rows"] for chunk in good])
