"""Running a task: into memory, or with `simulate` into a folder."""

import json
import logging
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from mdn_jax.config import DataConfig
from mdn_jax.configure import train_config
from mdn_jax.data import edits, folders
from mdn_jax.data.builtin_tasks import task_maker
from mdn_jax.data.simulations import Simulations, checked
from mdn_jax.data.supports import parse_supports
from mdn_jax.data.tasks import Outcome, Task
from mdn_jax.data.workers import Source, check_sendable, run_chunks
from trainkeel.config import Overrides, Sources
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output, to_json, write_json
from trainkeel.logs import Progress

log = logging.getLogger(__name__)
MAX_FIRST_FAILURES = 20
Chunk = tuple[range, Sequence[Outcome]]


def _chunks(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def draw_simulations(task: Task, n: int, *, seed: int = 0, chunk: int = DataConfig.chunk) -> Simulations:
    """The first n rows of a task, in this process: the same that `simulate` writes with this seed and chunk."""
    return draw_as_configured(task, n, seed, DataConfig(chunk=chunk))


def draw_as_configured(task: Task, n: int, seed: int, data: DataConfig) -> Simulations:
    """As `draw_simulations`, but in a worker if `data.max_seconds` is set. `data.task`, if any, names this task."""
    workers = int(data.max_seconds is not None)
    source = task_maker(data.task, data.task_kwargs) if workers and data.task else task
    chunks, finished = {}, run_chunks(source, seed, data.chunk, _chunks(n, data.chunk), workers, data.max_seconds)
    with Progress("simulating", n, unit="rows") as progress, closing(finished):  # Closing it ends the worker.
        for rows, outcomes in finished:
            chunks[rows.start] = folders.pack(rows, outcomes, task.summary)
            progress.update(rows.stop)
    theta, x, numbers = folders.join([chunks[start] for start in sorted(chunks)], "the task")
    about: dict[str, Any] = {"names": task.parameters, "support": task.support, "columns": task.observations}
    return checked(theta, x, **about, summary=task.summary, origin="the task", row_numbers=numbers)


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
    """Write `data.simulations` rows of `data.task` to the folder `out`. Chunks that are there already are kept.

    A few of their rows are simulated again first, and a simulator that now gives other values is refused.

    Args:
        task: Replaces `data.task`.
        workers: Processes to simulate in; one that dies costs one row. With 0, this process simulates,
            unless `data.max_seconds` is set.
        shard: `i/n` does every n-th chunk, starting with number i from 0: for the jobs of an array.
    """
    settings, folder = train_config(preset, config, overrides), check_output(out, folder=True)
    data, seed, (index, shards) = settings.data, settings.run.seed, _parse_shard(shard)
    if workers < 0:
        raise UserError(f"--workers must be at least 0, got {workers}")
    if task is None and data.task is None:
        raise UserError("simulate needs data.task: a built-in task or module:factory")
    source: Source = task or task_maker(str(data.task), data.task_kwargs)
    workers = max(workers, int(data.max_seconds is not None))
    check_sendable(source, workers)
    built = source if isinstance(source, Task) else source()
    about = {"task": None if task else data.task, "task_kwargs": data.task_kwargs, "seed": seed, "chunk": data.chunk}
    about |= {"simulations": data.simulations, **_describe(built, seed, data.chunk)}

    def run(chunks: Sequence[range]) -> Generator[Chunk, None, None]:
        return run_chunks(source if workers else built, seed, data.chunk, chunks, workers, data.max_seconds)

    def check_simulator() -> None:
        edits.check_folder(folder, built, lambda rows: dict(run([rows]))[rows])

    folders.claim(folder, json.loads(to_json(about)), check_simulator)
    have = folders.finished_chunks(folder)
    todo = [r for r in _chunks(data.simulations, data.chunk)[index::shards] if len(have.get(r.start, ())) < len(r)]
    done = 0
    with Progress("simulating", sum(map(len, todo)), unit="rows") as progress, closing(run(todo)) as chunks:
        for rows, outcomes in _unless_broken(chunks, proven=bool(have)):
            folders.write_chunk(folder, rows, folders.pack(rows, outcomes, built.summary))
            if rows.start in have:
                folders.chunk_path(folder, have[rows.start]).unlink(missing_ok=True)
            done += len(rows)
            progress.update(done)
    return {"path": folder, "new": done, **_conclude(folder)}


def _unless_broken(chunks: Iterable[Chunk], proven: bool) -> Iterator[Chunk]:
    """Hold failures back until a row succeeds: saved, they would count as done once a bug is mended.

    Args:
        proven: The simulator has worked before, so a few rows that are left may all fail.
    """
    held: list[Chunk] = []
    for chunk in (rest := iter(chunks)):
        held.append(chunk)
        if not all(outcome.error for outcome in chunk[1]):
            break
        if sum(len(rows) for rows, _ in held) >= MAX_FIRST_FAILURES:
            proven = False
            break
    if held and not proven and all(outcome.error for outcome in held[-1][1]):
        (first, outcomes), last = held[0], held[-1][0]
        raise UserError(f"every simulation in rows {first.start} to {last[-1]} failed: {outcomes[0].error}")
    yield from held
    yield from rest


def _describe(task: Task, seed: int, chunk: int) -> dict[str, Any]:
    d = len(first := task.run(seed, 0, chunk, [0], simulate=False)[0].theta)
    names = list(task.parameters) or [f"theta_{j}" for j in range(d)]
    if len(names) != d:
        raise UserError(f"the task names {len(names)} parameters, but its prior returns {d}")
    supports = [support.plain() for support in parse_supports(task.support, names)]
    about = {"parameters": names, "support": supports, "observations": list(task.observations), "summary": task.summary}
    return about | {"first_theta": np.nan_to_num(first).tolist(), "code": edits.code_digest(task)}


def _conclude(folder: Path) -> dict[str, int]:
    chunks = folders.read_chunks(folder, observations=False)
    failed, succeeded = folders.failures(chunks), sum(len(chunk["rows"]) for chunk in chunks)
    if failed:
        write_json(folder / "failures.json", {"version": folders.VERSION, "failures": failed})
        log.warning(
            "%d simulations failed; their parameters and errors are in %s", len(failed), folder / "failures.json"
        )
    missing = folders.read_description(folder)["simulations"] - succeeded - len(failed)
    return {"succeeded": succeeded, "failed": len(failed), "missing": missing}


def _parse_shard(shard: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise UserError(f"--shard {shard}: expected i/n with i from 0 to n − 1, such as 0/4")
    return int(found[1]), int(found[2])
