"""Reads what `data.source` can name: a CSV table, an NPZ file or a folder of simulations."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdn_jax.config import DataConfig
from mdn_jax.data import folders, proposals
from mdn_jax.data.cells import clean, is_missing
from mdn_jax.data.rows import Rows, stack_rows
from mdn_jax.data.simulations import Simulations, checked
from mdn_jax.data.supports import Support, encode_labels, parse_supports, undeclared_labels
from mdn_jax.data.tables import Table, read_table
from trainkeel.errors import UserError
from trainkeel.io import read_npz, refuse_url, warn_of_lookalikes

log = logging.getLogger(__name__)


def read_source(source: str, data: DataConfig, in_rounds: bool = False) -> Simulations:
    """Return the checked simulations in a table, an NPZ file or a folder."""
    path = Path(refuse_url(source)).expanduser()
    if path.is_dir():
        if not in_rounds and "mass" in (proposals.read_proposals(path) or {}):
            raise UserError(f"{path} is a later round, whose θ are not from the prior; only its own run can use it")
        return _from_folder(path, data)
    if path.suffix.lower() != ".npz":
        return _from_table(path, data)
    arrays = read_npz(path, ("theta", "x"), ("mask", "times"))
    x = folders.observation_of(arrays)
    declared = data.parameters, data.support, data.observations
    return checked(arrays["theta"], x, *declared, origin=str(path), missing=data.missing is not None)


def refuse_unread_keys(data: DataConfig, source: str | None) -> None:
    """Refuse the keys that this kind of source would ignore. A `source` of None stands for a task."""
    if source is None:
        unread, reason = ["parameters", "observations", "support"], "a task declares its own names and supports"
    elif Path(source).expanduser().is_dir():
        unread, reason = ["parameters", "observations"], "a folder of simulations has its own names"
    elif Path(source).suffix.lower() == ".npz":
        unread, reason = [], "an NPZ file is read whole"
    else:
        return
    for key in ("ignore", "group", "time", *unread):
        if getattr(data, key):
            raise UserError(f"data.{key} describes a table in data.source; {reason}")


def warn_if_trained_on(source: str, data: DataConfig, seed: int) -> None:
    """Warn if the test folder `source` repeats the rows that a run with `data` and `seed` was trained on."""

    def task_and_seed(folder: str | None) -> tuple[Any, Any] | None:
        if not folder or not Path(folder, folders.DESCRIPTION).expanduser().is_file():
            return None
        description = folders.read_description(Path(folder).expanduser())
        return description["task"], description["seed"]

    tested = task_and_seed(source)
    if tested and tested == (task_and_seed(data.source) if data.source else (data.task, seed)):
        log.warning("%s has training's task and seed, so it may repeat those rows; use another run.seed", source)


def _from_folder(folder: Path, data: DataConfig) -> Simulations:
    metadata, chunks = folders.read_description(folder), list(folders.read_chunks(folder))
    theta, x, numbers = folders.join(chunks, str(folder))
    missing = metadata["simulations"] - sum(len(chunk["rows"]) + len(chunk["failed_rows"]) for chunk in chunks)
    if missing > 0:
        log.warning("%s still lacks %d of its %d simulations", folder, missing, metadata["simulations"])
    names = metadata["parameters"]
    support = dict(zip(names, metadata["support"], strict=True)) | data.support
    declared = names, support, metadata["observations"], metadata["summary"]
    return checked(theta, x, *declared, origin=str(folder), row_numbers=numbers, missing=data.missing is not None)


def _from_table(path: Path, data: DataConfig) -> Simulations:
    if data.time and not data.group:
        raise UserError("data.time needs data.group, the column that tells the simulations apart")
    structure = {key: name for key, name in (("data.group", data.group), ("data.time", data.time)) if name}
    table = read_table(path, [*data.parameters, *data.observations, *structure.values()], data.decimal)
    if not data.parameters:
        raise UserError(f"set data.parameters=[a,b] to say which columns of {path} are parameters: {table.header[:12]}")
    parameters = [table.find(name, "data.parameters") for name in data.parameters]
    taken = {*parameters, *(table.find(name, key) for key, name in structure.items())}
    observed = _observed_columns(table, data, taken)
    if not observed:
        raise UserError(f"{path} has no column besides the parameters to be the observation")
    supports, lines = parse_supports(data.support, data.parameters), np.array(table.lines)
    theta = np.column_stack([_parameter_column(table, j, own) for j, own in zip(parameters, supports, strict=True)])
    x: Any = table.numbers(observed)
    if data.group:
        groups = list(group_rows(table, data.group).values())
        for rows in groups:
            same = np.isclose(theta[rows], theta[rows[0]], rtol=0, atol=0, equal_nan=True).all(1)
            if not same.all():
                raise UserError(f"{path}, row {lines[rows][~same][0]}: the parameters change within one {data.group}")
        x = gather_rows(table, x, groups, data.time)
        complete = np.isfinite(x.values).all(-1) & (x.times is None or np.isfinite(x.times))
        # Messages name a simulation by its first row that has a gap, if any has.
        named = [rows[flags[: len(rows)].argmin()] for rows, flags in zip(groups, complete, strict=True)]
        theta, lines = theta[named], lines[named]
    columns = data.observations or [table.header[j] for j in observed]
    declared = data.parameters, data.support, columns
    return checked(theta, x, *declared, origin=str(path), row_numbers=lines.tolist(), missing=data.missing is not None)


def _parameter_column(table: Table, j: int, support: Support) -> Any:
    """Return a parameter's values, which for a categorical one the table may give as labels."""
    place = f"{table.path}, column {table.title(j)}"
    if support.labels:
        return encode_labels([clean(cell) for cell in table.columns[j]], support, place, table.lines)
    if table.is_text(j) and not all(map(is_missing, table.columns[j])):
        raise undeclared_labels(place, table.title(j), table.columns[j])
    return table.numbers([j])[:, 0]


def _observed_columns(table: Table, data: DataConfig, taken: set[int]) -> list[int]:
    """Return the columns that `data.observations` names, or else all columns of numbers that have no other role."""
    if data.observations:
        observed = [table.find(name, "data.observations") for name in data.observations]
        if both := taken.intersection(observed):
            raise UserError(f"data.observations: the column {table.title(min(both))} has another role already")
        return observed
    others = other_columns(table, taken | {table.find(name, "data.ignore") for name in data.ignore})
    if text := [j for j in others if table.is_text(j)]:
        log.warning("%s: left out the columns that hold no numbers: %s", table.path, ", ".join(map(table.title, text)))
    observed = [j for j in others if j not in text]
    for j in observed:
        if not table.header[j]:
            raise UserError(f"{table.path}: column {table.title(j)} has no name; name it, or set data.observations")
        table.find(table.header[j], "data.source")  # This refuses a name that occurs twice.
    return observed


def other_columns(table: Table, taken: set[int]) -> list[int]:
    """Return the columns that are not `taken`, except an index column."""
    left = [j for j in range(len(table.header)) if j not in taken]
    if len(left) > 1 and table.is_index(left[0]):
        log.info("%s: column %s is taken for an index and left out", table.path, table.title(left.pop(0)))
    return left


def group_rows(table: Table, name: str) -> dict[str, list[int]]:
    """Return the rows of each observation, by its label, in a table that has one row per trial or time."""
    groups: dict[str, list[int]] = {}
    for row, cell in enumerate(table.columns[table.find(name, "data.group")]):
        if not (label := clean(cell)):
            raise UserError(f"{table.path}, row {table.lines[row]}, column {name}: the cell is empty")
        groups.setdefault(label, []).append(row)
    warn_of_lookalikes(groups, f"{table.path}, column {name}", "observations")
    return groups


def gather_rows(table: Table, values: NDArray[Any], groups: Sequence[list[int]], time: str | None) -> Rows:
    """Return the table's `values` as one padded observation for each group, with the column `time` as its times."""
    times = table.numbers([table.find(time, "data.time")])[:, 0] if time else None
    return stack_rows([Rows(values[rows], None, None if times is None else times[rows]) for rows in groups])
