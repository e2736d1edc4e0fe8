"""A folder of simulations: a description, and chunks that are whole or absent, so any number of jobs can fill it."""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mdn_jax.data.rows import Rows, concatenate_rows, values_of
from mdn_jax.data.tasks import Outcome, stack_observations
from trainkeel.errors import UserError
from trainkeel.io import TEMPORARY, atomic_file, read_json, read_npz, write_json

log = logging.getLogger(__name__)
DESCRIPTION, FORMAT, VERSION = "simulations.json", "mdn-jax-simulations", 1
SAME = ("task", "task_kwargs", "seed", "chunk")  # What decides a row's values.
FIELDS: dict[str, type] = {"simulations": int, "parameters": list, "support": list}
FIELDS |= dict.fromkeys((*SAME, "observations", "summary"), object)
Arrays = dict[str, Any]


def read_description(folder: Path) -> dict[str, Any]:
    about = read_json(folder / DESCRIPTION) if (folder / DESCRIPTION).is_file() else None
    if not isinstance(about, dict) or about.get("format") != FORMAT:
        raise UserError(f"{folder} is not a folder that `mdn-jax simulate` wrote")
    if isinstance(version := about.get("version"), int) and version > VERSION:
        raise UserError(f"{folder} has format version {version}; this mdn-jax reads up to {VERSION}")
    for key in (key for key, kind in FIELDS.items() if key not in about or not isinstance(about[key], kind)):
        raise UserError(f"{folder / DESCRIPTION} is damaged: {key} is missing or of the wrong kind")
    if len(about["parameters"]) != len(about["support"]) or not all(isinstance(x, str) for x in about["parameters"]):
        raise UserError(f"{folder / DESCRIPTION} is damaged: expected a name and a support for each parameter")
    return about


def claim(folder: Path, about: dict[str, Any], check_simulator: Callable[[], None]) -> None:
    """Start a folder, or check that these simulations continue it. `check_simulator` is the last and dearest check."""
    if (folder / DESCRIPTION).exists():
        before = read_description(folder)
        for key in (key for key in SAME if before[key] != about[key]):
            raise UserError(f"{folder} was simulated with {key} {before[key]}, not {about[key]}; choose another --out")
        if finished_chunks(folder):  # Until then the task may still be mended.
            _check_same_task(folder, before, about)
            check_simulator()
            before = read_description(folder)  # That may have taken long, and another job may have asked for more.
            about = about | {"code": before.get("code") or about["code"]}
        about = about | {"simulations": max(before["simulations"], about["simulations"])}
    elif any(not path.name.startswith((TEMPORARY, DESCRIPTION)) for path in folder.glob("*")):
        raise UserError(f"{folder} is not empty and holds no simulations; choose another --out")
    write_json(folder / DESCRIPTION, {"format": FORMAT, "version": VERSION, **about})


def _check_same_task(folder: Path, before: dict[str, Any], about: dict[str, Any]) -> None:
    """Its name does not tell: the code may have been edited, and a task given in Python has none."""
    changed = [key for key in ("parameters", "support", "observations", "summary") if before[key] != about[key]]
    if changed or not np.allclose(before.get("first_theta", about["first_theta"]), about["first_theta"], 1e-5, 0):
        what = changed[0] if changed else "prior"
        raise UserError(f"{folder} was simulated by a task that differs in its {what}; choose another --out")


def finished_chunks(folder: Path) -> dict[int, range]:
    """By first row. Of a last chunk that was extended, the longer."""
    names = (re.fullmatch(r"rows_(\d+)_(\d+)\.npz", path.name) for path in sorted(folder.glob("chunks/rows_*.npz")))
    return {int(name[1]): range(int(name[1]), int(name[2])) for name in names if name}


def chunk_path(folder: Path, rows: range) -> Path:
    return folder / "chunks" / f"rows_{rows.start:09d}_{rows.stop:09d}.npz"


def pack(rows: range, outcomes: Sequence[Outcome], summary: str | None) -> Arrays:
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


def read_chunk(folder: Path, rows: range, observations: bool = True) -> Arrays:
    required = ("rows", "theta", "failed_rows", "failed_theta", "errors")
    return read_npz(chunk_path(folder, rows), required, ("x", "mask", "times") if observations else ())


def read_chunks(folder: Path, observations: bool = True) -> list[Arrays]:
    return [read_chunk(folder, rows, observations) for rows in finished_chunks(folder).values()]


def failures(chunks: Sequence[Arrays]) -> list[dict[str, Any]]:
    columns = ((chunk["failed_rows"], chunk["failed_theta"], chunk["errors"]) for chunk in chunks)
    found = (entry for parts in columns for entry in zip(*parts, strict=True))
    return [{"row": int(row), "theta": theta.tolist(), "error": str(error)} for row, theta, error in found]


def observation_of(arrays: Arrays) -> Any:
    has_rows = "mask" in arrays or "times" in arrays
    return Rows(arrays["x"], arrays.get("mask"), arrays.get("times")) if has_rows else arrays["x"]


def join(chunks: Sequence[Arrays], origin: str) -> tuple[Any, Any, Any]:
    """θ, x and the row numbers of all that succeeded."""
    good, failed = [chunk for chunk in chunks if "x" in chunk], failures(chunks)
    first = f"; row {failed[0]['row']}: {failed[0]['error']}" if failed else ""
    if not good:
        raise UserError(f"{origin}: no simulation has succeeded{first}")
    if failed:
        log.warning("%s: left out %d simulations that failed%s", origin, len(failed), first)
    xs = [observation_of(chunk) for chunk in good]
    shapes = sorted({values_of(x).shape[1:] for x in xs})
    if len(shapes) == 1 and not any(isinstance(x, Rows) for x in xs):
        x: Any = np.concatenate(xs)
    elif all(len(shape) == 2 and shape[1] == shapes[0][-1] for shape in shapes):
        x = concatenate_rows([x if isinstance(x, Rows) else Rows(x) for x in xs])
    else:
        raise UserError(f"{origin}: x has shapes {shapes[0]} and {shapes[-1]}; only n in [n, p] may vary")
    return np.concatenate([chunk["theta"] for chunk in good]), x, np.concatenate([chunk["rows"] for chunk in good])
