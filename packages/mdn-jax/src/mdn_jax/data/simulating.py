"""Runs a task and keeps its rows in memory."""

from contextlib import closing
from functools import partial

from mdn_jax.config import DataConfig
from mdn_jax.data import folders
from mdn_jax.data.builtin_tasks import get_task
from mdn_jax.data.simulations import Simulations, checked
from mdn_jax.data.tasks import Task
from mdn_jax.data.workers import run_chunks, split_into_chunks
from trainkeel.logs import Progress


def draw_simulations(
    task: Task, n: int, *, seed: int = 0, chunk: int = DataConfig.chunk, missing: bool = False
) -> Simulations:
    """Simulate the first n rows of a task in this process. `simulate` writes the same rows.

    Args:
        task: The prior and the simulator.
        n: The number of rows.
        seed: The seed from which each row's generator is derived.
        chunk: The number of rows in one call of a batched task.
        missing: Keep the rows of which only some cells are NaN.

    Returns:
        The simulations. Rows that failed or hold NaN are left out, with a warning.

    Raises:
        UserError: If no row succeeds, or a parameter lies outside its support.

    Example:
        >>> from mdn_jax import get_task
        >>> data = draw_simulations(get_task("slcp"), 50)
        >>> data.theta.shape, data.x.shape
        ((50, 5), (50, 8))
    """
    return draw_as_configured(task, n, seed, DataConfig(chunk=chunk, missing=0 if missing else None))


def draw_as_configured(task: Task, n: int, seed: int, data: DataConfig) -> Simulations:
    """Simulate n rows, in a worker if `data.max_seconds` is set. `data.task` must be None or name this task."""
    workers = int(data.max_seconds is not None)
    source = partial(get_task, data.task, **data.task_kwargs) if workers and data.task else task
    finished = run_chunks(source, seed, data.chunk, split_into_chunks(n, data.chunk), workers, data.max_seconds)
    chunks = {}
    with Progress("simulating", n, unit="rows") as progress, closing(finished):  # Closing it ends the worker.
        for rows, outcomes in finished:
            chunks[rows.start] = folders.pack(rows, outcomes, task.summary)
            progress.update(rows.stop)
    theta, x, numbers = folders.join([chunks[start] for start in sorted(chunks)], "the task")
    declared = task.parameters, task.support, task.observations, task.summary
    return checked(theta, x, *declared, origin="the task", row_numbers=numbers, missing=data.missing is not None)
