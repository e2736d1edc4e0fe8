"""Fills the report's template, page.html. The page has no script and loads nothing."""

import base64
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import PIL.Image

from trainkeel.errors import UserError
from trainkeel.io.archives import reading
from trainkeel.io.atomic import PathLike, atomic_file, check_output
from trainkeel.io.csv_text import csv_bytes
from trainkeel.logs.media import Image
from trainkeel.logs.metrics import list_media
from trainkeel.logs.profiles import read_profile
from trainkeel.report.axis import check_axis, shared_axis
from trainkeel.report.curves import COLOURS, plot_metric
from trainkeel.report.introduction import introduce, listing
from trainkeel.report.runs import RunRecord, compare, read_runs
from trainkeel.report.seeds import compare_settings, group_seeds, split_leading

EARLIER_PICTURES = 3
SMALL_WIDTH = 560  # The page enlarges a picture that is narrower than this many pixels.
Content = str | Image | Sequence[Mapping[str, Any]]


def write_report(
    runs: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    csv: PathLike | None = None,
    title: str | None = None,
    sections: Mapping[str, Content] | None = None,
    against: str = "step",
    refresh: int | None = None,
) -> Path:
    """Write one self-contained HTML page about a run, or a comparison of several runs.

    Runs that differ only in `run.seed` are shown as their mean, with its standard error.

    Args:
        runs: Run folders, or folders that hold runs. It may be empty if there are `sections`.
        out: The page. The default is report.html in the one folder given, or in the current folder for several.
        csv: Also write this table, with a row for each run: the config keys that differ, and the best metric.
        title: The page's title. The default is the run's name, or the number of runs.
        sections: Your own sections by heading, shown before the runs. Each is text, an `Image`, or a list of rows.
        against: The curves' horizontal axis: "step", "time" for the seconds of training, or a logged counter such as
            "env_steps". A section whose runs lack it uses the step.
        refresh: A browser reloads the page after this many seconds. Give it if you are going to write the page again.

    Returns:
        The page's path.

    Raises:
        UserError: If a path holds no run, `against` is no counter of any run, or an output would replace one of a
            run's own files.
    """
    paths = [runs] if isinstance(runs, str) or not isinstance(runs, Sequence) else list(runs)
    if not paths and (not sections or csv is not None):
        raise UserError("runs is empty; name at least one run folder")
    if refresh is not None and refresh < 1:
        raise UserError(f"refresh must be at least 1 second, got {refresh}")
    records = read_runs(paths) if paths else []
    check_axis(against, records)
    out = check_output(out or Path(paths[0] if len(paths) == 1 else "") / "report.html")
    if csv is not None and check_output(csv).resolve() == out.resolve():
        raise UserError(f"{csv} cannot hold both the page and the table")
    page = _page(records, title, sections or {}, against, refresh)
    if csv is not None:
        table = compare(records)
        with atomic_file(csv) as file:
            file.write(csv_bytes([table[0], *(row.values() for row in table)]))
    with atomic_file(out) as file:
        file.write(page.encode(errors="replace"))
    return out


def _page(
    runs: Sequence[RunRecord], title: str | None, own_sections: Mapping[str, Content], against: str, refresh: int | None
) -> str:
    # Runs of different kinds, such as two stages, share neither config keys nor axes, so each kind gets a section.
    kinds: dict[frozenset[str], list[RunRecord]] = {}
    for run in runs:
        kinds.setdefault(frozenset(key.split(".")[0] for key in run.config), []).append(run)
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["style"] = lambda data: _style(io.BytesIO(data))
    environment.tests["image"] = lambda value: isinstance(value, Image)
    return environment.get_template("page.html").render(
        title=title or (runs[0].name if len(runs) == 1 else f"{len(runs)} runs"),
        own_sections=own_sections,
        groups=[_group(group, shared_axis(against, group)) for group in kinds.values()],
        colours=COLOURS,
        refresh=refresh,
    )


def _group(runs: Sequence[RunRecord], against: str) -> dict[str, Any]:
    """Collect what the page shows about runs of one kind."""
    settings = group_seeds(runs)
    leading, others = split_leading(settings, len(COLOURS))
    names = list(dict.fromkeys(name for run in runs for name in run.results.get("metrics", {})))
    names = [name for name in names if name.startswith("eval/")] or names
    metrics = {name for run in runs for row in run.rows for name in row} - {"step", against}
    ranked = {run.summary["best_metric"] for run in runs}
    ordered = sorted(metrics, key=lambda name: (name not in ranked, name.startswith("time/"), "loss" not in name, name))
    return {
        "runs": runs,
        "heading": listing(run.name for run in runs),
        "introduction": introduce(settings, against),
        "settings": [setting.name for setting in settings],
        "legend": [setting.name for setting in leading],
        "over_seeds": compare_settings(settings) if len(settings) < len(runs) else [],
        "comparison": compare(runs),
        "results": [[name, *(each.over_seeds(partial(_final, name)) for each in settings)] for name in names],
        "media": [series for each in leading for series in _media(each.runs[0], with_earlier=len(runs) == 1)],
        "curves": {name: plot_metric(name, leading, against, others) for name in ordered},
        "profiles": {run.name: profile for run in runs if (profile := read_profile(run.folder))},
    }


def _final(name: str, run: RunRecord) -> Any:
    return run.results.get("metrics", {}).get(name)


def _media(run: RunRecord, with_earlier: bool) -> Iterable[dict[str, Any]]:
    """Yield the last picture of each series and, if asked, a few evenly spaced earlier ones."""
    # Names without a group, such as samples, come before diagnostics such as entropy/prefix.
    for name, files in sorted(list_media(run.folder).items(), key=lambda item: "/" in item[0]):
        *earlier, last = sorted(files)
        stride = max(1, math.ceil(len(earlier) / EARLIER_PICTURES))
        shown = [_picture(step, files[step]) for step in earlier[::stride]] if with_earlier else []
        yield {"run": run.name, "name": name, "last": _picture(last, files[last]), "earlier": shown}


def _picture(step: int, path: Path) -> dict[str, Any]:
    with reading(path, "an image"):
        return {"step": step, "data": path.read_bytes(), "kind": path.suffix[1:], "style": _style(path)}


def _style(file: Path | io.BytesIO) -> str:
    """Return a picture's CSS class. Smoothing would blur a small picture, but a large one needs it to shrink."""
    with PIL.Image.open(file) as image:
        return "pixels" if image.width < SMALL_WIDTH else ""
