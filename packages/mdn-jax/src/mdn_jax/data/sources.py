"""What `data.source` can name: a CSV table, an NPZ file or a folder of simulations."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdn_jax.config import DataConfig
from mdn_jax.data import folders
from mdn_jax.data.cells import clean
from mdn_jax.data.rows import Rows, stack_rows
from mdn_jax.data.simulations import Simulations, checked
from mdn_jax.data.tables import Table, read_table
from trainkeel.errors import UserError
from trainkeel.io import read_npz, refuse_url, warn_of_lookalikes

log = logging.getLogger(__name__)
TABLE_KEYS: tuple[str, ...] = ("ignore", "group", "time")


def read_source(source: str, data: DataConfig) -> Simulations:
    path = Path(refuse_url(source)).expanduser()
    if path.is_dir():
        return _from_folder(path, data)
    if path.suffix.lower() != ".npz":
        return _from_table(path, data)
    arrays = read_npz(path, ("theta", "x"), ("mask", "times"))
    about: dict[str, Any] = {"names": data.parameters, "support": data.support, "columns": data.observations}
    return checked(arrays["theta"], folders.observation_of(arrays), **about, origin=str(path))


def refuse_unread_keys(data: DataConfig, source: str | None) -> None:
    """Refuse the keys that this kind of source would ignore. None is a task."""
    unread, kind = TABLE_KEYS, "an NPZ file is read whole"
    if source is None:
        unread, kind = (*unread, "parameters", "observations", "support"), "a task declares its own names and supports"
    elif Path(source).expanduser().is_dir():
        unread, kind = (*unread, "parameters", "observations"), "a folder of simulations has its own names"
    elif Path(source).suffix.lower() != ".npz":
        return
    for key in (key for key in unread if getattr(data, key)):
        raise UserError(f"data.{key} describes a table in data.source; {kind}")


def warn_if_trained_on(source: str, data: DataConfig, seed: int) -> None:
    """Of a folder to be judged on, whose rows are those that a run with `data` and `seed` has drawn or read."""

    def origin(folder: str | None) -> list[Any] | None:
        if not folder or not Path(folder, folders.DESCRIPTION).expanduser().is_file():
            return None
        about = folders.read_description(Path(folder).expanduser())
        return [about["task"], about["seed"]]

    if (judged := origin(source)) and judged == (origin(data.source) if data.source else [data.task, seed]):
        log.warning("%s has training's task and seed, so it may repeat those rows; use another run.seed", source)


def _from_folder(folder: Path, data: DataConfig) -> Simulations:
    about, chunks = folders.read_description(folder), folders.read_chunks(folder)
    theta, x, numbers = folders.join(chunks, str(folder))
    if (missing := about["simulations"] - sum(len(c["rows"]) + len(c["failed_rows"]) for c in chunks)) > 0:
        log.warning("%s still lacks %d of its %d simulations", folder, missing, about["simulations"])
    names, support = about["parameters"], dict(zip(about["parameters"], about["support"], strict=True)) | data.support
    details: dict[str, Any] = {"columns": about["observations"], "summary": about["summary"], "row_numbers": numbers}
    return checked(theta, x, names=names, support=support, origin=str(folder), **details)


def _from_table(path: Path, data: DataConfig) -> Simulations:
    if data.time and not data.group:
        raise UserError("data.time needs data.group, the column that tells the simulations apart")
    structure = {key: name for key, name in (("data.group", data.group), ("data.time", data.time)) if name}
    table = read_table(path, [*data.parameters, *data.observations, *structure.values()], data.mark)
    if not data.parameters:
        raise UserError(f"set data.parameters=[a,b] to say which columns of {path} are parameters: {table.header[:12]}")
    parameters = [table.find(name, "data.parameters") for name in data.parameters]
    taken = {*parameters, *(table.find(name, key) for key, name in structure.items())}
    if data.observations:
        observed = [table.find(name, "data.observations") for name in data.observations]
        if both := taken.intersection(observed):
            raise UserError(f"data.observations: the column {table.title(min(both))} has another role already")
    else:
        observed = other_columns(table, taken | {table.find(name, "data.ignore") for name in data.ignore})
        if text := [j for j in observed if table.is_text(j)]:
            log.warning("%s: left out, for holding no numbers: %s", path, ", ".join(map(table.title, text)))
        observed = [j for j in observed if j not in text]
        for j in observed:
            if not table.header[j]:
                raise UserError(f"{path}: column {table.title(j)} has no name; name it, or set data.observations")
            table.find(table.header[j], "data.source")  # Refuses a name that stands twice.
    if not observed:
        raise UserError(f"{path} has no column besides the parameters to be the observation")
    theta, lines = table.numbers(parameters), np.array(table.lines)
    x: Any = table.numbers(observed)
    if data.group:
        groups = list(group_rows(table, data.group).values())
        for rows in groups:
            same = np.isclose(theta[rows], theta[rows[0]], 0, 0, equal_nan=True).all(1)
            if not same.all():
                raise UserError(
                    f"{path}, row {lines[rows[same.argmin()]]}: the parameters change within one {data.group}"
                )
        x = gather_rows(table, x, groups, data.time)
        whole = np.isfinite(x.values).all(-1) & (x.times is None or np.isfinite(x.times))
        # Messages name a simulation by its first row that has a gap, if any has.
        named = [rows[found[: len(rows)].argmin()] for rows, found in zip(groups, whole, strict=True)]
        theta, lines = theta[named], lines[named]
    columns = list(data.observations) or [table.header[j] for j in observed]
    about: dict[str, Any] = {"names": data.parameters, "support": data.support, "columns": columns}
    return checked(theta, x, **about, origin=str(path), row_numbers=lines.tolist())


def other_columns(table: Table, taken: set[int]) -> list[int]:
    """All that are left, but for an index."""
    left = [j for j in range(len(table.header)) if j not in taken]
    if len(left) > 1 and table.is_index(left[0]):
        log.info("%s: column %s is taken for an index and left out", table.path, table.title(left.pop(0)))
    return left


def group_rows(table: Table, name: str) -> dict[str, list[int]]:
    """The rows of each observation in a table that has one row per trial or time."""
    groups: dict[str, list[int]] = {}
    for row, cell in enumerate(table.columns[table.find(name, "data.group")]):
        if not (label := clean(cell)):
            raise UserError(f"{table.path}, row {table.lines[row]}, column {name}: the cell is empty")
        groups.setdefault(label, []).append(row)
    warn_of_lookalikes(groups, f"{table.path}, column {name}", "observations")
    return groups


def gather_rows(table: Table, values: NDArray[Any], groups: Sequence[list[int]], time: str | None) -> Rows:
    times = table.numbers([table.find(time, "data.time")])[:, 0] if time else None
    return stack_rows([Rows(values[rows], None, None if times is None else times[rows]) for rows in groups])
