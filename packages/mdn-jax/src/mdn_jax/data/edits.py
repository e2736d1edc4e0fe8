"""Detects that a simulator was edited after it made the rows of a folder or a run."""

import hashlib
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdn_jax.data import folders
from mdn_jax.data.rows import Rows, plain_rows, take
from mdn_jax.data.simulations import Simulations
from mdn_jax.data.tasks import Outcome, Task
from trainkeel.errors import UserError

log = logging.getLogger(__name__)
REPEATED_ROWS = 3  # Only a few rows are simulated again, since each may take hours.
ROUNDING = 1e-4  # The relative difference that another machine's arithmetic may explain.
PROJECTIONS = 8


def code_digest(task: Task) -> str | None:
    """Return a checksum of the module that defines the simulator, or None if its source cannot be found."""
    try:
        module = inspect.getmodule(getattr(task.simulator, "func", task.simulator))  # A partial has its function there.
        return hashlib.sha256(inspect.getsource(module).encode()).hexdigest()[:32] if module else None
    except (OSError, TypeError):
        return None


def check_folder(folder: Path, task: Task, run: Callable[[range], Sequence[Outcome]]) -> None:
    """Refuse to add to a folder if `run` no longer gives its first rows. Warn where that cannot be decided."""
    chunk = next((chunk for chunk in folders.read_chunks(folder) if "x" in chunk), None)
    if chunk is None:
        return
    numbers = chunk["rows"][chunk["rows"] < chunk["rows"][0] + REPEATED_ROWS]
    rows = range(numbers[0], numbers[-1] + 1)
    stored = [_values(chunk, i) for i in range(len(numbers))]

    def simulate_again() -> tuple[list[NDArray[Any]], list[str]]:
        """Return the values of those rows, and the errors of the ones that now fail."""
        outcomes = run(rows)
        chosen = [outcomes[number - rows.start] for number in numbers]
        values = [_values(folders.pack(range(1), [outcome], task.summary), 0) for outcome in chosen]
        return values, [outcome.error for outcome in chosen if outcome.error]

    now, errors = simulate_again()
    if not _agree(stored, now):
        if _agree(now, simulate_again()[0]):
            how = f"now fails ({errors[0]})" if errors else "gives other values"
            cause = f"differs in its simulator: for the rows from {rows.start}, this one {how}"
            raise UserError(f"{folder} was simulated by a task that {cause}; choose another --out")
        log.warning("the simulator is not reproducible, so an edit to it since %s began cannot be detected", folder)
    if folders.read_description(folder).get("code") not in (None, code_digest(task)):
        log.warning("the simulator's module has changed since %s began; its rows may come from two models", folder)


def _values(chunk: folders.Arrays, index: int) -> NDArray[Any]:
    """Return one observation's unmasked values, [rows, columns], with any times last. A failed one has none."""
    if "x" not in chunk:
        return np.empty(0)
    x = take(folders.observation_of(chunk), index)
    if not isinstance(x, Rows):
        return np.asarray(x).reshape(-1, x.shape[-1])
    values = x.values if x.times is None else np.column_stack([x.values, x.times])
    return np.asarray(values if x.mask is None else values[x.mask.astype(bool)])


def _agree(first: list[NDArray[Any]], second: list[NDArray[Any]]) -> bool:
    """Say whether two lists of observations are equal up to rounding."""
    for a, b in zip(first, second, strict=True):
        if a.shape != b.shape:
            return False
        # A value near zero may be the difference of large ones, so the column's size sets the tolerance.
        alike = np.concatenate([other for other in first if other.shape[1:] == a.shape[1:]])
        size = np.abs(np.nan_to_num(alike, posinf=0, neginf=0)).max(0, initial=0)
        if not np.allclose(a, b, rtol=0, atol=ROUNDING * size, equal_nan=True):
            return False
    return True


def sketch(data: Simulations) -> dict[str, Any]:
    """Return an exact checksum, and a few projections of the data that an edit moves but rounding hardly does."""
    parts = (data.theta, *plain_rows(data.x))
    table = np.column_stack([part.reshape(len(data), -1) for part in parts if part is not None])
    table = np.nan_to_num(table)
    sizes = table.std(0) + 0.01 * np.abs(table.mean(0)) + 1e-300
    by_row, by_column = map(_waves, table.shape)
    values = np.sum((by_row.T @ (table / sizes)) * by_column.T, 1) / np.sqrt(table.size)
    scales = np.log(sizes) @ by_column / np.sqrt(len(sizes))
    return {"checksum": data.fingerprint(), "sketch": [*values.tolist(), *scales.tolist()]}


def _waves(n: int) -> Any:
    """Return weights [n, PROJECTIONS]. They are not random, because a later NumPy may change its generator."""
    return np.cos(np.outer(np.arange(1, n + 1), np.arange(1, PROJECTIONS + 1)) ** 1.5)


def check_run(out: Path, before: Mapping[str, Any] | None, now: Mapping[str, Any]) -> None:
    """Refuse to continue a run on simulations whose `sketch` differs from its own by more than rounding."""
    if before is None or before["checksum"] == now["checksum"]:
        return
    if not np.allclose(before["sketch"], now["sketch"], rtol=0, atol=ROUNDING):
        cause = "its simulator, prior, seed or keys have changed"
        raise UserError(f"the task's data is not what this run was trained on: {cause}; choose another --out")
    log.warning("the simulations differ slightly from those of %s: by another machine's rounding, or a small edit", out)
