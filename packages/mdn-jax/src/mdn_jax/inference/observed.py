"""Reads the observations that `infer` is given, from a file or from memory."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mdn_jax.config import DataConfig
from mdn_jax.data.cells import clean
from mdn_jax.data.folders import observation_of
from mdn_jax.data.rows import Rows, plain_rows, take
from mdn_jax.data.sources import gather_rows, group_rows, other_columns
from mdn_jax.data.tables import Table, read_table
from mdn_jax.models.observations import ALLOW_MISSING, Layout
from trainkeel.errors import UserError
from trainkeel.io import read_npz

log = logging.getLogger(__name__)


def read_observations(path: Path, layout: Layout, data: DataConfig, grouped: bool) -> tuple[Any, list[str]]:
    """Return x, and a label for each observation if the file gives them.

    With `grouped`, the column `data.group` must be there. Otherwise a file without it is one set or sequence.
    """
    if path.suffix.lower() == ".npz":
        return observation_of(read_npz(path, ("x",), ("mask", "times"))), []
    has_rows = layout.rows is not None or (len(layout.shape) == 2 and bool(data.group or layout.names))
    structure = [name for name in (data.group, data.time) if name and has_rows]
    table = read_table(path, [*layout.names, *structure], data.decimal)
    taken = {table.find(name, "data.group") for name in structure if grouped or table.has(name)}
    columns = _find_columns(table, layout.names, layout.shape[-1] if has_rows else layout.width, taken)
    x: Any = table.numbers(columns)
    if (refused := np.isinf(x) if layout.missing else ~np.isfinite(x)).any():
        row, column = np.argwhere(refused)[0]
        advice = f"; {ALLOW_MISSING}" if np.isnan(x[row, column]) else ""
        problem = "an infinite value" if layout.missing else "a missing or infinite value"
        raise UserError(f"{table.place(row, columns[column])}: an observation cannot have {problem}{advice}")
    unused = [j for j in range(len(table.header)) if j not in (*columns, *taken)]
    labels: list[str] = []
    if has_rows:
        groups = group_rows(table, data.group) if data.group and table.has(data.group) else {}
        if data.time and (blank := ~np.isfinite(table.numbers([j := table.find(data.time, "data.time")]))).any():
            raise UserError(f"{table.place(int(blank.argmax()), j)}: a time cannot be missing or infinite")
        x = gather_rows(table, x, list(groups.values()) or [list(range(len(x)))], data.time)
        labels = list(groups)
    elif candidates := [j for j in unused if table.is_index(j) or table.is_text(j)]:
        cells = [clean(cell) for cell in table.columns[candidates[0]]]
        if all(cells) and len(set(cells)) == len(cells):
            labels = cells
            unused.remove(candidates[0])
    if unused:
        log.info("%s: the model does not use %s", path, ", ".join(table.title(j) for j in unused[:10]))
    return x, labels


def _find_columns(table: Table, names: Sequence[str], width: int, taken: set[int]) -> list[int]:
    """Return the model's columns: by name if both sides have names, or else all columns of numbers in order."""
    defaults = [f"x_{j}" for j in range(width)]
    if not names and all(map(table.has, defaults)):
        names = defaults
    if names and any(table.header):
        return [table.find(name, "the model reads it") for name in names]
    columns = [j for j in other_columns(table, taken) if not table.is_text(j) or len(table.header) <= width]
    if len(columns) != width:
        raise UserError(f"{table.path} has {len(columns)} columns of numbers, but the model takes {width}")
    if width > 1:
        log.info("%s: there are no names to match, so its columns are taken in order", table.path)
    return columns


def as_batch(x: Any, layout: Layout) -> Any:
    """Return the observations in the model's shape, with exactly one leading axis."""
    rows = plain_rows(x, "the observations")
    values, keeps_rows = rows.values, isinstance(x, Rows) or rows.mask is not None
    if layout.rows is None:
        values = values.reshape(-1, 1) if layout.shape == (1,) and values.ndim < 2 else values
        if values.ndim == 2 and values.shape[1] == math.prod(layout.shape):  # A table has flattened them.
            values = values.reshape(-1, *layout.shape)
        # A model of a fixed shape takes the values of `Rows` that hide nothing and have no times.
        keeps_rows = isinstance(x, Rows) and not (np.all(x.mask) and x.times is None)
    x = rows._replace(values=values) if keeps_rows else values
    layout.check_shape(x)
    if values.ndim == len(layout.shape):
        return take(x, None)
    if values.ndim > len(layout.shape) + 1:
        raise UserError(f"the observations have shape {values.shape}; expected one leading axis at most")
    return x
