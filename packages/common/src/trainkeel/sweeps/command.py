"""`sweep`, which checks its arguments, starts or continues the plan, and runs the trials."""

import logging
import os
import signal
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from trainkeel.config.overrides import Overrides, Sources, named_keys
from trainkeel.errors import UserError
from trainkeel.io.atomic import PathLike, check_output
from trainkeel.notebook.results import as_table
from trainkeel.sweeps import summary
from trainkeel.sweeps.devices import worker_environments
from trainkeel.sweeps.folder import SweepFolder
from trainkeel.sweeps.plan import Plan, Search
from trainkeel.sweeps.search import import_optuna
from trainkeel.sweeps.space import Range, Space, read_space
from trainkeel.sweeps.training_command import TrainingCommand, as_arguments, as_files
from trainkeel.sweeps.workers import Workers

log = logging.getLogger(__name__)
DEFAULT_PARALLEL = 4


def sweep(
    package: str | ModuleType,
    out: PathLike,
    *,
    verb: str = "train",
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    source: PathLike | None = None,
    allow_code: bool = False,
    vary: Sequence[str] | Mapping[str, Any] = (),
    seeds: int = 1,
    search: int | None = None,
    search_seed: int | None = None,
    parallel: int | None = None,
    prune_after: int | None = None,
    workers: int | None = None,
    threads: int = 1,
    gpus: Sequence[int] = (),
    retry_failed: bool = False,
) -> dict[str, Any]:
    """Train over a grid, over seeds or by an Optuna search, or continue the sweep that is in `out`.

    Each trial is a process with an ordinary run folder, and its value is the best `run.best_metric` that it has logged.
    Kills and the number of workers change neither the trials nor the winner. Several calls, also on different machines,
    may share one sweep.

    Args:
        package: A package or its command's name, or a module of your own whose `CommandLine` has a training verb.
        out: The sweep's folder.
        verb: The training verb.
        preset: The name of one of the package's presets.
        config: One or more YAML files, mappings or configs. Later ones win.
        overrides: Keys that are the same in every trial, such as `["run.steps=100"]` or `{"run.steps": 100}`.
        source: The `--from` of a verb that builds on a trained model.
        allow_code: Whether the verb gets `--allow-code`.
        vary: The keys that vary, such as `{"lr": [0.01, 0.1]}` or `["lr=0.01,0.1"]`. A search also takes ranges, such
            as `{"lr": "1e-4..1e-1:log"}`.
        seeds: How many seeds each point of a grid gets, from `run.seed` upwards.
        search: The number of trials of a search. With None, the whole grid runs.
        search_seed: The seed of the search's own choices, by default 0.
        parallel: How many trials of a search may run at once, by default 4. Each learns from those at least this far
            before it.
        prune_after: The first step at which a search may prune a trial. By default, any evaluation may.
        workers: How many trials this call runs at once. The default is one for each of `gpus`, or else one.
        threads: The CPU threads of each trial.
        gpus: The numbers of the GPUs that the workers take in turn.
        retry_failed: Whether trials that have failed run again.

    Returns:
        The `status` (finished, unfinished or interrupted), the `trials` and the `best`. Each trial has its `run`
        folder's name, `settings`, `status`, `step`, `value` and `error`. `best` has the winning `settings`, the
        `metric`, its mean `value` and `standard_error` over the seeds, and the `runs`; it is None without a winner.
        A notebook displays this dict as a table.

    Raises:
        UserError: If an argument or a key is invalid, or if the sweep in `out` was defined differently.
        KeyboardInterrupt: On Ctrl-C, once the running trials have saved.
    """
    _check_counts(1, seeds=seeds, search=search, parallel=parallel, workers=workers, threads=threads)
    _check_counts(0, search_seed=search_seed, prune_after=prune_after)
    space, arguments = read_space(vary), as_arguments(overrides)
    named = named_keys(arguments)
    if both := sorted(named & space.keys()):
        raise UserError(f"{both[0]} is both varied and set for all trials; leave one of the two out")
    if search is None:
        _check_grid(space, seeds, search_seed=search_seed, parallel=parallel, prune_after=prune_after)
        method = None
    else:
        _check_search(space, seeds)
        method = Search(search, search_seed or 0, parallel or DEFAULT_PARALLEL, prune_after or 0)
    environments = worker_environments(workers, threads, gpus)
    module = package.__name__ if isinstance(package, ModuleType) else package.replace("-", "_")
    model = None if source is None else os.fspath(source).rstrip("/")
    folder = SweepFolder(check_output(out, folder=True))

    with tempfile.TemporaryDirectory(prefix="trainkeel-sweep-") as scratch:
        command = TrainingCommand(module, verb, preset, as_files(config, Path(scratch)), arguments, model, allow_code)
        stored = folder.find_plan()
        comparable = stored and stored.space.keys() == space.keys() and not folder.never_trained(stored)
        probe, resolved = command.resolve(space, stored.probe if stored and comparable else None)
        command = command.with_copied_files(Path(scratch))
        asked = Plan(module, verb, model, threads, space, seeds, method, probe, resolved)
        asked.check()
        plan = _settle(folder, asked, named, retry_failed)
        log.info("%s has %d trials; their output goes to %s", folder.path, plan.size, folder.log(0).parent)
        if method and len(environments) > method.parallel:
            log.warning("only %d trials of this search run at once; a new search takes --parallel", method.parallel)
        if space and plan.config.get("run.best_metric") is None:
            log.warning("run.best_metric is not set, so this sweep will have no winner, and it cannot be set later")
        running = Workers(folder, plan, command, environments)
        stopped_by = running.run()
    return as_table(_conclude(folder, stopped_by, running.shared))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check_counts(minimum: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < minimum):
            raise UserError(f"{_flag(name)} must be a whole number of at least {minimum}, got {count}")


def _check_grid(space: Space, seeds: int, **search_options: int | None) -> None:
    if given := [name for name, value in search_options.items() if value is not None]:
        raise UserError(f"{_flag(given[0])} has no effect without --search; --workers N runs N trials at once")
    if ranges := [key for key, values in space.items() if isinstance(values, Range)]:
        raise UserError(f"--vary {ranges[0]} is a range, which needs --search N; for a grid, list its values")
    if not space and seeds == 1:
        raise UserError("there is nothing to sweep; give --vary KEY=A,B or --seeds N")


def _check_search(space: Space, seeds: int) -> None:
    if not space:
        raise UserError("--search needs a key to vary, such as --vary KEY=1e-4..1e-1:log")
    if seeds != 1:
        raise UserError("--seeds cannot be used with --search; repeat its best settings over seeds in another sweep")
    import_optuna()


def _settle(folder: SweepFolder, asked: Plan, named: Collection[str], retry_failed: bool) -> Plan:
    """Store the plan of a new sweep, or extend that of the sweep in the folder, and return it."""
    with folder.locked():
        stored = folder.find_plan()
        if stored is None:
            plan = asked.with_grid()
        elif folder.never_trained(stored) and (folder.has_ended(stored) or not _continues(stored, asked, named)):
            # Nothing is lost, so the corrected command need not find another folder.
            folder.forget_failures(stored)
            plan = asked.with_grid()
        else:
            plan = stored.continued_as(asked, named)
            if retry_failed:
                folder.forget_failures(stored)
        if plan != stored:
            folder.write_plan(plan)
    return plan


def _continues(stored: Plan, asked: Plan, named: Collection[str]) -> bool:
    try:
        stored.continued_as(asked, named)
    except UserError:
        return False
    return True


def _conclude(folder: SweepFolder, stopped_by: int | None, shared: bool) -> dict[str, Any]:
    """Write the table and the report, and return the results."""
    results = summary.summarise(folder)
    log.info("%s", summary.in_words(results))
    if stopped_by:  # The job may be killed soon, so there is no report.
        log.info("the same command continues the sweep")
        if stopped_by == signal.SIGINT:
            raise KeyboardInterrupt
        return results | {"status": "interrupted", "signal": stopped_by}
    if results["status"] != "finished":
        log.info("other commands are running the rest" if shared else "the same command continues the sweep")
    if results["status"] == "finished" or not shared:
        summary.write_page(folder, results)
    return results
