"""`simulate`: runs a slow simulator into a folder, from which it can continue."""

import dataclasses
import json
import logging
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mdn_jax.config import TrainConfig, train_config
from mdn_jax.data import edits, folders, proposals
from mdn_jax.data.builtin_tasks import get_task
from mdn_jax.data.supports import default_names, parse_supports
from mdn_jax.data.tasks import Task
from mdn_jax.data.workers import Chunk, Source, build_task, check_sendable, run_chunks, split_into_chunks
from trainkeel.config import Overrides, Sources
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output, to_json, write_json
from trainkeel.logs import Progress
from trainkeel.scopes import restores_settings

log = logging.getLogger(__name__)
MAX_FIRST_FAILURES = 20


@restores_settings
def simulate(
    out: PathLike,
    *,
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    task: Task | None = None,
    workers: int = 0,
    shard: str = "0/1",
) -> dict[str, Any]:
    """Write `data.simulations` rows of `data.task` to a folder, keeping the chunks that it has already.

    A few of the existing rows are simulated again first, to detect an edited simulator. If `out` is the folder of a
    round, such as `RUN/rounds/2`, it simulates the θ that `train` has proposed there.

    Args:
        out: The folder.
        preset: The name of a preset.
        config: One or more YAML files, mappings or `TrainConfig`s. Later ones win.
        overrides: Single keys, such as `["data.simulations=500"]`.
        task: A task that replaces `data.task`.
        workers: The number of processes to simulate in. One that dies costs one row. With 0 this process
            simulates, unless `data.max_seconds` is set.
        shard: `i/n` runs every n-th chunk, starting with number i (from 0), for the jobs of an array.

    Returns:
        The folder's `path`, the number of `new` rows, and how many in all have `succeeded`, have `failed` or are
        `missing`.

    Raises:
        UserError: If the folder holds other files or another task's rows, or if all of the first rows fail.

    Example:
        >>> simulate("sims", overrides=["data.task=two_moons", "data.simulations=20"])["succeeded"]
        20
    """
    return fill_folder(check_output(out, folder=True), train_config(preset, config, overrides), task, workers, shard)


def fill_folder(
    folder: Path, config: TrainConfig, task: Task | None, workers: int, shard: str = "0/1"
) -> dict[str, Any]:
    """Do the work of `simulate`. The folder of a round has its own θ, their number and their seed."""
    data, seed = config.data, config.run.seed
    if workers < 0:
        raise UserError(f"--workers must be at least 0, got {workers}")
    if task is None and data.task is None:
        raise UserError("simulate needs data.task: a built-in task or module:factory")
    source: Source = task or partial(get_task, str(data.task), **data.task_kwargs)
    if proposed := proposals.read_proposals(folder):
        data, seed = dataclasses.replace(data, simulations=len(proposed["theta"])), int(proposed["seed"])
        source = partial(_proposed_task, source, proposed["theta"])
    own_chunks = split_into_chunks(data.simulations, data.chunk)[_parse_shard(shard)]
    workers = max(workers, int(data.max_seconds is not None))
    check_sendable(source, workers)
    built = build_task(source)
    metadata = {"task": None if task else data.task, "task_kwargs": data.task_kwargs, "seed": seed, "chunk": data.chunk}
    metadata |= {"simulations": data.simulations, **_describe(built, seed, data.chunk)}

    def run(chunks: Sequence[range]) -> Generator[Chunk, None, None]:
        return run_chunks(source if workers else built, seed, data.chunk, chunks, workers, data.max_seconds)

    def check_simulator() -> None:
        edits.check_folder(folder, built, lambda rows: dict(run([rows]))[rows])

    folders.claim(folder, json.loads(to_json(metadata)), check_simulator)
    saved = folders.finished_chunks(folder)
    todo = [rows for rows in own_chunks if len(saved.get(rows.start, ())) < len(rows)]
    done = 0
    with Progress("simulating", sum(map(len, todo)), unit="rows") as progress, closing(run(todo)) as chunks:
        for rows, outcomes in _unless_broken(chunks, has_worked=bool(saved)):
            folders.write_chunk(folder, rows, folders.pack(rows, outcomes, built.summary))
            if rows.start in saved:  # The new chunk extends a shorter one.
                folders.chunk_path(folder, saved[rows.start]).unlink(missing_ok=True)
            done += len(rows)
            progress.update(done)
    return {"path": folder, "new": done, **_count_outcomes(folder)}


def _proposed_task(source: Source, thetas: Any) -> Task:
    return proposals.with_thetas(build_task(source), thetas)


def _unless_broken(chunks: Iterator[Chunk], has_worked: bool) -> Iterator[Chunk]:
    """Hold failed chunks back until a row succeeds. If they were saved, they would count as done after a bug fix.

    If the simulator `has_worked` before, the few rows that are left may all fail.
    """
    held: list[Chunk] = []
    for rows, outcomes in chunks:
        held.append((rows, outcomes))
        all_failed = all(outcome.error for outcome in outcomes)
        too_many = sum(len(chunk[0]) for chunk in held) >= MAX_FIRST_FAILURES
        if too_many or not all_failed:
            break
    if held and all_failed and (too_many or not has_worked):
        first_rows, first_outcomes = held[0]
        raise UserError(f"every simulation in rows {first_rows.start} to {rows[-1]} failed: {first_outcomes[0].error}")
    yield from held
    yield from chunks


def _describe(task: Task, seed: int, chunk: int) -> dict[str, Any]:
    """Return what the folder's description records of the task itself."""
    first = task.run(seed, chunk, range(1), simulate=False)[0].theta
    names = tuple(task.parameters) or default_names(len(first))
    if len(names) != len(first):
        raise UserError(f"the task names {len(names)} parameters, but its prior returns {len(first)}")
    supports = [support.plain() for support in parse_supports(task.support, names)]
    columns = list(task.observations)
    declared = {"parameters": names, "support": supports, "observations": columns, "summary": task.summary}
    return declared | {"first_theta": np.nan_to_num(first).tolist(), "code": edits.code_digest(task)}


def _count_outcomes(folder: Path) -> dict[str, int]:
    """Count the folder's rows, and list those that failed in failures.json."""
    chunks = list(folders.read_chunks(folder, observations=False))
    succeeded = sum(len(chunk["rows"]) for chunk in chunks)
    if failed := folders.failures(chunks):
        path = folder / "failures.json"
        write_json(path, {"version": folders.VERSION, "failures": failed})
        log.warning("%d simulations failed; their parameters and errors are in %s", len(failed), path)
    missing = folders.read_description(folder)["simulations"] - succeeded - len(failed)
    return {"succeeded": succeeded, "failed": len(failed), "missing": missing}


def _parse_shard(shard: str) -> slice:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise UserError(f"--shard {shard}: expected i/n with i from 0 to n − 1, such as 0/4")
    return slice(int(found[1]), None, int(found[2]))
