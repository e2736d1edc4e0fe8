"""The sentences that open a section of the report: what was trained, and how to read the section."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trainkeel.report.axis import axis_label
from trainkeel.report.curves import COLOURS
from trainkeel.report.runs import RunRecord, shared_ranking
from trainkeel.report.seeds import Setting

MAX_LISTED = 3


def introduce(settings: Sequence[Setting], against: str) -> str:
    """Describe runs of one kind from their configs and their checkpoints' metadata."""
    runs = [run for setting in settings for run in setting.runs]
    return " ".join([_what(runs, len(settings)), *_how_to_read(runs, len(settings), against)])


def listing(words: Iterable[object]) -> str:
    """Join the distinct words as in "a, b and c". Of a long list, only the first are named."""
    distinct = list(dict.fromkeys(map(str, words)))
    if len(distinct) > MAX_LISTED + 1:
        distinct = [*distinct[:MAX_LISTED], f"{len(distinct) - MAX_LISTED} more"]
    return " and ".join(filter(None, [", ".join(distinct[:-1]), *distinct[-1:]]))


def _what(runs: Sequence[RunRecord], settings: int) -> str:
    def info(key: str) -> str:
        return listing(value for run in runs if (value := _mapping(run, "info").get(key)))

    text = "This run" if len(runs) == 1 else f"These {len(runs)} runs"
    if package := info("package"):
        text += f" of {package}"
    networks = listing(f"the {name}" for run in runs for name in _trained_parts(run))
    text += f" trained {networks or 'a model'}"
    if preset := info("preset"):
        text += f" from the preset {preset}"
    if data := listing(entry for run in runs for entry in _data(run)):
        text += f" on {data}"
    fewest, most = min(run.summary["step"] for run in runs), max(run.summary["step"] for run in runs)
    text += f" for {fewest:,} to {most:,} steps" if fewest < most else f" for {most:,} step{'s' * (most != 1)}"
    if settings < len(runs):
        text += ", with different seeds" if settings == 1 else f", in {settings} settings with different seeds"
    return f"{text}."


def _how_to_read(runs: Sequence[RunRecord], settings: int, against: str) -> Iterable[str]:
    if ranking := shared_ranking(runs):
        metric, mode = ranking
        yield f"The figure to watch is {metric}, for which {'higher' if mode == 'max' else 'lower'} is better."
    yield f"The curves show each logged value against {'the step' if against == 'step' else axis_label(against)}."
    if settings > len(COLOURS):
        which = "best" if ranking else "first"
        yield f"The {which} {len(COLOURS)} settings have colours and pictures, and the others' curves are grey."
    if settings < len(runs):
        yield "A bold line is the mean over seeds, and its band and each ± are one standard error of that mean."
        yield "Where the seeds cover different ranges, faint lines show them one by one."


def _mapping(run: RunRecord, key: str) -> Mapping[str, Any]:
    value = run.about.get(key)
    return value if isinstance(value, Mapping) else {}


def _trained_parts(run: RunRecord) -> list[str]:
    """Return the parts of the state that have an optimizer, which an `Updater` names PART_KIND."""
    owners = {name.rpartition("_")[0] for name in _mapping(run, "optimizers")}
    return [part for part in run.about.get("parts", ()) if part in owners]


def _data(run: RunRecord) -> list[str]:
    """Name the data by the text at a fingerprinted key. For a fingerprint without a key, look in its section."""
    identity = _mapping(run, "identity")
    sections = {name.split(".")[0] for name in identity if name not in run.config}
    found: dict[str, str] = {}
    for key, value in run.config.items():
        section = key.split(".")[0]
        if isinstance(value, str) and value not in ("", "auto") and (key in identity or section in sections):
            found.setdefault(section, f"{key}={value}")
    return list(found.values())
