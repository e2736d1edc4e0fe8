"""Lists a sweep's trials, names the winner, and writes the table and the report."""

import logging
import math
from collections import Counter
from statistics import fmean, stdev
from typing import Any

from trainkeel.io.atomic import atomic_file, to_json
from trainkeel.io.csv_text import csv_bytes
from trainkeel.logs.metrics import METRICS
from trainkeel.sweeps.folder import REPORT, TABLE, SweepFolder, trial_name
from trainkeel.sweeps.outcomes import Outcome
from trainkeel.sweeps.plan import Plan

log = logging.getLogger(__name__)


def summarise(folder: SweepFolder) -> dict[str, Any]:
    """Return the results of the sweep as it stands, and write its table."""
    with folder.locked():
        plan = folder.read_plan()
        outcomes = [folder.read_outcome(number) for number in range(len(plan.trials))]
        trials = [_describe(plan, number, outcome) for number, outcome in enumerate(outcomes)]
        rows = [_row(trial, [*plan.space, "run.seed"]) for trial in trials]
        if rows:
            with atomic_file(folder.path / TABLE) as file:
                file.write(csv_bytes([rows[0], *(row.values() for row in rows)]))
    finished = len(outcomes) == plan.size and all(outcomes)
    return {"status": "finished" if finished else "unfinished", "best": _best(plan, outcomes), "trials": trials}


def _describe(plan: Plan, number: int, outcome: Outcome | None) -> dict[str, Any]:
    trial = {"run": trial_name(number), "settings": _settings(plan, number)}
    if outcome is None:
        return trial | {"status": "unfinished", "step": None, "value": None, "error": None}
    return trial | {"status": outcome.status, "step": outcome.step, "value": outcome.value, "error": outcome.error}


def _settings(plan: Plan, number: int) -> dict[str, Any]:
    settings = {key: plan.value(key, text) for key, text in plan.trials[number].items()}
    return settings | {"run.seed": settings.get("run.seed", plan.config["run.seed"])}


def _row(trial: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    """Return a trial as a flat row. A config key that is named like one of the other columns gets a suffix."""
    row = {"run": trial["run"]}
    for key in keys:
        value = trial["settings"][key]
        row[f"{key} (key)" if key in trial else key] = to_json(value) if isinstance(value, list | dict) else value
    return row | {name: trial[name] for name in ("status", "step", "value", "error")}


def _best(plan: Plan, outcomes: list[Outcome | None]) -> dict[str, Any] | None:
    """Return the settings with the best mean over seeds. Ties go to the earlier trial.

    Settings compete only if all of their seeds have finished, since the survivors' mean would flatter them.
    """
    scored = {n: each for n, each in enumerate(outcomes) if each and each.status == "finished" and each.curve}
    groups: dict[tuple[str, ...], dict[int, float]] = {}
    for number, outcome in scored.items():
        assert outcome.value is not None
        identity = plan.identity({key: plan.trials[number][key] for key in plan.space})
        groups.setdefault(identity, {})[number] = outcome.value
    complete = [group for group in groups.values() if len(group) == plan.seeds]
    if not complete:
        return None
    example = next(iter(scored.values()))
    winner = (max if example.mode == "max" else min)(complete, key=lambda group: fmean(group.values()))
    settings, values = _settings(plan, min(winner)), list(winner.values())
    return {
        "settings": {key: settings[key] for key in plan.space},
        "metric": example.metric,
        "value": fmean(values),
        "standard_error": stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None,
        "runs": list(map(trial_name, winner)),
    }


def in_words(results: dict[str, Any]) -> str:
    """Say how many trials have ended in which way, and which settings are best."""
    counts = Counter(trial["status"] for trial in results["trials"])
    text = f"Trials: {', '.join(f'{count} {status}' for status, count in sorted(counts.items())) or 'none yet'}."
    if best := results["best"]:
        settings = "".join(f"{key}={value}, " for key, value in best["settings"].items())
        error = "" if best["standard_error"] is None else f" (standard error {best['standard_error']:.2g})"
        text += f" Best: {settings}{best['metric']} {best['value']:.5g}{error}, in {', '.join(best['runs'])}."
    elif counts["finished"] and all(trial["value"] is None for trial in results["trials"]):
        text += " No trial has logged a run.best_metric, so there is no winner."
    return text


def write_page(folder: SweepFolder, results: dict[str, Any]) -> None:
    """Write the report on the trials that have logged anything, below the list of all trials."""
    from trainkeel.report import write_report

    trials = results["trials"]
    runs = [folder.path / trial["run"] for trial in trials if (folder.path / trial["run"] / METRICS).exists()]
    if runs:
        sections: dict[str, Any] = {"Sweep": in_words(results)}
        sections["Trials"] = [_row(trial, list(trials[0]["settings"])) for trial in trials]
        with folder.locked():
            page = write_report(runs, folder.path / REPORT, title=folder.path.resolve().name, sections=sections)
        log.info("report: %s", page)
