"""Fills the report's template, page.html. The page has no script and loads nothing."""

import base64
import math
from collections.abc import Iterable, Mapping, Sequence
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
from trainkeel.report.curves import COLOURS, plot_metric
from trainkeel.report.runs import RunRecord, compare, read_runs

EARLIER_PICTURES = 3
Content = str | Image | Sequence[Mapping[str, Any]]


def write_report(
    runs: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    csv: PathLike | None = None,
    title: str | None = None,
    sections: Mapping[str, Content] | None = None,
) -> Path:
    """Write one self-contained HTML page about a run, or a comparison of several runs.

    Args:
        runs: Run folders, or folders that hold runs.
        out: The page. The default is report.html in the one folder given, or in the current folder for several.
        csv: Also write this table, with a row for each run: the config keys that differ, and the best metric.
        title: The page's title. The default is the run's name, or the number of runs.
        sections: Your own sections by heading, shown before the runs. Each is text, an `Image`, or a list of rows.

    Returns:
        The page's path.

    Raises:
        UserError: If a path holds no run, or if an output would replace one of a run's own files.
    """
    paths = [runs] if isinstance(runs, str) or not isinstance(runs, Sequence) else list(runs)
    records = read_runs(paths)
    out = check_output(out or Path(paths[0] if len(paths) == 1 else "") / "report.html")
    if csv is not None and check_output(csv).resolve() == out.resolve():
        raise UserError(f"{csv} cannot hold both the page and the table")
    page = _page(records, title, sections or {})
    if csv is not None:
        table = compare(records)
        with atomic_file(csv) as file:
            file.write(csv_bytes([table[0], *(row.values() for row in table)]))
    with atomic_file(out) as file:
        file.write(page.encode(errors="replace"))
    return out


def _page(runs: Sequence[RunRecord], title: str | None, own_sections: Mapping[str, Content]) -> str:
    # Runs of different kinds, such as two stages, share neither config keys nor axes, so each kind gets a section.
    kinds: dict[frozenset[str], list[RunRecord]] = {}
    for run in runs:
        kinds.setdefault(frozenset(key.split(".")[0] for key in run.config), []).append(run)
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.tests["image"] = lambda value: isinstance(value, Image)
    return environment.get_template("page.html").render(
        title=title or (runs[0].name if len(runs) == 1 else f"{len(runs)} runs"),
        own_sections=own_sections,
        groups=[_group(group) for group in kinds.values()],
        colours=COLOURS,
    )


def _group(runs: Sequence[RunRecord]) -> dict[str, Any]:
    """Collect what the page shows about runs of one kind."""
    finals = [run.results.get("metrics", {}) for run in runs]
    names = list(dict.fromkeys(name for final in finals for name in final))
    names = [name for name in names if name.startswith("eval/")] or names
    metrics = {name for run in runs for row in run.rows for name in row} - {"step"}
    ordered = sorted(metrics, key=lambda name: (name.startswith("time/"), "loss" not in name, name))
    return {
        "runs": runs,
        "comparison": compare(runs),
        "results": [[name, *(final.get(name) for final in finals)] for name in names],
        "media": [series for run in runs for series in _media(run, with_earlier=len(runs) == 1)],
        "curves": {name: plot_metric(name, runs) for name in ordered},
    }


def _media(run: RunRecord, with_earlier: bool) -> Iterable[dict[str, Any]]:
    """Yield the last picture of each series and, if asked, a few evenly spaced earlier ones."""
    # Names without a group, such as samples, come before diagnostics such as entropy/prefix.
    for name, files in sorted(list_media(run.folder).items(), key=lambda item: "/" in item[0]):
        *earlier, last = sorted(files)
        stride = max(1, math.ceil(len(earlier) / EARLIER_PICTURES))
        shown = [_picture(step, files[step]) for step in earlier[::stride]] if with_earlier else []
        yield {"run": run.name, "name": name, "last": _picture(last, files[last]), "earlier": shown}


def _picture(step: int, path: Path) -> dict[str, Any]:
    with reading(path, "an image"), PIL.Image.open(path) as image:
        small = image.width < 560  # The page enlarges it, and smoothing would hide what the model drew.
    return {"step": step, "data": path.read_bytes(), "kind": path.suffix[1:], "style": "pixels" if small else ""}
