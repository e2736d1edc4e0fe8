"""The observations that `infer` is asked about."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mdn_jax.config import DataConfig
from mdn_jax.data.cells import clean
from mdn_jax.data.folders import observation_of
from mdn_jax.data.sources import gather_rows, group_rows, other_columns
from mdn_jax.data.tables import Table, read_table
from trainkeel.errors import UserError
from trainkeel.io import read_npz

if TYPE_CHECKING:
    from mdn_jax.models.observations import Layout

log = logging.getLogger(__name__)


def read_observations(path: Path, layout: "Layout", data: DataConfig, grouped: bool) -> tuple[Any, list[str]]:
    """x, and a label for each observation if the file gives them.

    Args:
        grouped: Whether the column `data.group` must be there. A file without it is one set or sequence.
    """
    has_rows = layout.rows is not None or (len(layout.shape) == 2 and bool(data.group or layout.names))
    names, width = layout.names, layout.shape[-1] if has_rows else layout.width
    if path.suffix.lower() == ".npz":
        return observation_of(read_npz(path, ("x",), ("mask", "times"))), []
    structure = [name for name in (data.group, data.time) if name and has_rows]
    table = read_table(path, [*names, *structure], data.mark)
    taken = {table.find(name, "data.group") for name in structure if grouped or table.has(name)}
    columns = _columns(table, names, width, taken)
    values = table.numbers(columns)
    if (bad := np.argwhere(~np.isfinite(values))).size:
        row, column = bad[0]
        where = f"{path}, row {table.lines[row]}, column {table.title(columns[column])}"
        raise UserError(f"{where}: an observation cannot have a missing or infinite value")
    unused = [j for j in range(len(table.header)) if j not in (*columns, *taken)]
    x: Any
    if has_rows:
        groups = group_rows(table, data.group) if data.group and table.has(data.group) else None
        x, labels = (
            gather_rows(table, values, list((groups or {"": [*range(len(values))]}).values()), data.time),
            list(groups or ()),
        )
    else:
        label = next((j for j in unused if table.is_index(j) or table.is_text(j)), None)
        cells = [] if label is None else [clean(cell) for cell in table.columns[label]]
        x, labels = values, cells if all(cells) and len(set(cells)) == len(cells) else []
        unused = [j for j in unused if j != label or not labels]
    if unused:
        log.info("%s: the model does not use %s", path, ", ".join(table.title(j) for j in unused[:10]))
    return x, labels


def _columns(table: Table, names: Sequence[str], width: int, taken: set[int]) -> list[int]:
    defaults = [f"x_{j}" for j in range(width)]
    if names := (names if any(table.header) else ()) or (defaults if all(map(table.has, defaults)) else ()):
        return [table.find(name, "the model was trained on it") for name in names]
    columns = [j for j in other_columns(table, taken) if not table.is_text(j) or len(table.header) <= width]
    if len(columns) != width:
        raise UserError(f"{table.path} has {len(columns)} columns of numbers, but the model takes {width}")
    if width > 1:
        log.info("%s: there are no names to match, so its columns are taken in order", table.path)
    return columns
