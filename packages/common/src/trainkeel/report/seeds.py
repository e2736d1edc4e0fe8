"""Groups the runs that differ only in their seed, and summarises their results."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from trainkeel.config.run_keys import RunConfig
from trainkeel.config.schema import flatten, to_dict
from trainkeel.io.atomic import to_json
from trainkeel.report.runs import RunRecord, differing_keys, shared_ranking

# These `run.` keys say where a run computes and what it records, and not what it learns.
INCIDENTAL = "device eval_every keep log_every max_minutes profile save_every save_in_background wandb".split()  # noqa: SIM905
INCIDENTAL += ["deterministic"]
MAX_KEYS_IN_A_NAME = 3


@dataclass(frozen=True)
class Setting:
    """One config, and its runs with different seeds."""

    name: str
    keys: dict[str, Any]  # Its values of the keys that differ between the settings.
    runs: Sequence[RunRecord]

    def over_seeds(self, value_of: Callable[[RunRecord], Any]) -> Any:
        """Return a lone run's value, or as text the mean of the finished seeds and its standard error."""
        if len(self.runs) == 1:
            return value_of(self.runs[0])
        found = (value_of(run) for run in self.runs if run.is_finished)
        values = [value for value in found if isinstance(value, int | float) and math.isfinite(value)]
        if not values:
            return None
        error = f" ± {stdev(values) / math.sqrt(len(values)):.2g}" if len(values) > 1 else ""
        count = f" ({len(values)} of {len(self.runs)} seeds)" if len(values) < len(self.runs) else ""
        return f"{fmean(values):.5g}{error}{count}"


def group_seeds(runs: Sequence[RunRecord]) -> list[Setting]:
    """Return the settings of these runs, in the order of their first runs."""
    groups = [group for alike in _split(runs, _essentials) for group in _distinct_seeds(alike)]
    configs = [_essentials(group[0]) for group in groups]
    differing = differing_keys(configs)
    keys = [{key: config.get(key) for key in differing} for config in configs]
    names = [", ".join(f"{key}={_text(value)}" for key, value in own.items()) for own in keys]
    if not 0 < len(differing) <= MAX_KEYS_IN_A_NAME or len(set(names)) < len(names):
        names = [f"{group[0].name} and {len(group) - 1} more" for group in groups]
    return [
        Setting(name if len(group) > 1 else group[0].name, own, group)
        for name, own, group in zip(names, keys, groups, strict=True)
    ]


def compare_settings(settings: Sequence[Setting]) -> list[dict[str, Any]]:
    """Return a row for each setting, with the keys that differ and the mean of its runs' best values."""
    rows = []
    for setting in settings:
        row = {"setting": setting.name, **setting.keys, "seeds": len(setting.runs)}
        if metric := next((run.summary["best_metric"] for run in setting.runs if run.summary["best_metric"]), None):
            row[f"best {metric}"] = setting.over_seeds(lambda run: run.summary["best_value"])
        rows.append(row)
    return rows


def split_leading(settings: Sequence[Setting], count: int) -> tuple[list[Setting], list[Setting]]:
    """Return at most `count` settings to tell apart, and the rest.

    If there are more, the best come first, by the mean of their runs' best values. Without a shared metric, the
    order stays.
    """
    ordered = list(settings)
    if len(ordered) > count and (ranking := shared_ranking(run for setting in settings for run in setting.runs)):
        sign = -1 if ranking[1] == "max" else 1

        def cost(setting: Setting) -> float:
            values = [value for run in setting.runs if (value := run.summary["best_value"]) is not None]
            return sign * fmean(values) if values else math.inf

        ordered.sort(key=cost)
    return ordered[:count], ordered[count:]


def _essentials(run: RunRecord) -> dict[str, Any]:
    """Return the config without the seed and the incidental keys. A `run.` key that is newer than the run is added."""
    config = flatten({"run": to_dict(RunConfig())}) | run.config
    ignored = {f"run.{name}" for name in ("seed", *INCIDENTAL)}
    if config["run.patience"]:
        ignored.remove("run.eval_every")  # It then decides when the run ends.
    return {key: value for key, value in sorted(config.items()) if key not in ignored}


def _distinct_seeds(runs: list[RunRecord]) -> list[list[RunRecord]]:
    """Split runs with equal configs until no seed repeats, since a repeat would make the error look too small.

    Such runs usually differ in an input that is no config key, such as the first stage that they were trained on.
    """
    for groups in ([runs], _split(runs, lambda run: run.about.get("identity"))):
        if all(len(_split(group, lambda run: run.config.get("run.seed"))) == len(group) for group in groups):
            return groups
    return [[run] for run in runs]


def _split(runs: Iterable[RunRecord], key: Callable[[RunRecord], Any]) -> list[list[RunRecord]]:
    groups: dict[str, list[RunRecord]] = {}
    for run in runs:
        groups.setdefault(to_json(key(run)), []).append(run)
    return list(groups.values())


def _text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)
