"""Reads run folders for the report, and builds the table that compares them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trainkeel.checkpoints.checkpoint import score
from trainkeel.checkpoints.manager import run_checkpoints
from trainkeel.config.schema import flatten
from trainkeel.config.yaml_text import infer_types, parse_value
from trainkeel.errors import UserError
from trainkeel.io.atomic import PathLike, refuse_url, to_json
from trainkeel.io.text import read_json, read_text
from trainkeel.logs.metrics import METRICS, read_metrics


@dataclass(frozen=True)
class RunRecord:
    """What the report knows about one run."""

    name: str
    folder: Path
    config_text: str
    config: dict[str, Any]  # By dotted key.
    rows: list[dict[str, Any]]
    results: dict[str, Any]  # Empty while it trains, or after a kill.

    @property
    def is_finished(self) -> bool:
        return self.results.get("status") == "finished"

    @cached_property
    def about(self) -> dict[str, Any]:
        """The metadata of the newest checkpoint. It is empty if there is none."""
        return next((c.about for c in run_checkpoints(self.folder).all()[::-1] if c.about), {})

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The run's status, its last step, and the best value of its ranking metric."""
        store = run_checkpoints(self.folder)
        ranking = store.ranking
        saved = [{"step": c.step, **c.about.get("metrics", {})} for c in store.all()]
        scored = [row for row in saved[::-1] + self.rows[::-1] if ranking and row.get(ranking[0]) is not None]
        best: dict[str, Any] = max(scored, key=lambda row: score(row, ranking), default={})
        metric = ranking[0] if ranking else ""
        step = max((row["step"] for row in saved + self.rows), default=0)
        status = self.results.get("status", "unfinished")
        best_keys = {"best_metric": metric, "best_value": best.get(metric), "best_step": best.get("step")}
        return {"status": status, "step": step, **best_keys}


def read_runs(paths: Sequence[PathLike]) -> list[RunRecord]:
    """Read the runs at or below these paths. Each is named by the part of its path that differs from the others."""
    folders: list[Path] = []
    for path in (Path(refuse_url(path)) for path in paths):
        if not (found := list(_find(path, depth=3))):
            raise UserError(f"{path} holds no run" if path.exists() else f"{path} does not exist")
        folders += [folder.resolve() for folder in found]
    folders = list(dict.fromkeys(folders))
    root = os.path.commonpath([folder.parent for folder in folders])
    return [_read(folder, folder.relative_to(root).as_posix()) for folder in folders]


def _find(path: Path, depth: int) -> Iterator[Path]:
    if (path / METRICS).is_file():
        yield path
    elif depth and path.is_dir():
        for child in sorted(path.iterdir()):
            yield from _find(child, depth - 1)


def _read(folder: Path, name: str) -> RunRecord:
    config, results = folder / "config.yaml", folder / "results.json"
    text = read_text(config) if config.exists() else ""
    values = infer_types(parse_value(text, str(config))) or {}
    outcome = read_json(results) if results.exists() else {}
    if not isinstance(values, dict):
        raise UserError(f"{config} is not the config of a run")
    if not isinstance(outcome, dict) or not isinstance(outcome.get("metrics", {}), dict):
        raise UserError(f"{results} does not hold the results of a run")
    return RunRecord(name, folder, text, flatten(values), read_metrics(folder), outcome)


def compare(runs: Sequence[RunRecord]) -> list[dict[str, Any]]:
    """Return a row for each run, with the config keys whose values differ between the runs, and its summary."""
    differing = differing_keys([run.config for run in runs])
    return [{"run": run.name, **{key: run.config.get(key) for key in differing}, **run.summary} for run in runs]


def shared_ranking(runs: Iterable[RunRecord]) -> tuple[str, str] | None:
    """Return the metric that ranks these runs and its mode, or None if they have none or disagree."""
    rankings = {tuple(ranking) for run in runs if (ranking := run.about.get("ranking"))}
    return rankings.pop() if len(rankings) == 1 else None


def differing_keys(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose values differ between the configs that have them."""
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({to_json(config[key]) for config in configs if key in config}) > 1]
