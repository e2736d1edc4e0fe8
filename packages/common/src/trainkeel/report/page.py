"""The report's HTML. It has no script and loads nothing; all that comes from a run is escaped."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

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
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
Content = str | Image | Sequence[Mapping[str, Any]]


def write_report(
    runs: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    csv: PathLike | None = None,
    title: str | None = None,
    sections: Mapping[str, Content] | None = None,
) -> Path:
    """Write the page about one or more runs, or all runs below a folder, and return its path.

    Args:
        out: By default report.html in the one folder given, or in the current folder for several.
        csv: Also write a row per run, with the differing config keys and the best metric.
        sections: Your own, by heading, shown before the runs. Each is text, an `Image`, or a table as a list of rows.
    """
    paths = [runs] if isinstance(runs, str) or not isinstance(runs, Sequence) else list(runs)
    records = read_runs(paths)
    out = check_output(out or Path(paths[0] if len(paths) == 1 else "") / "report.html")
    if csv is not None and check_output(csv).resolve() == out.resolve():
        raise UserError(f"{csv} cannot hold both the page and the table")
    table = compare(records)
    page = _page(records, table, title, sections or {})
    if csv is not None:
        with atomic_file(csv) as file:
            file.write(csv_bytes([table[0], *(row.values() for row in table)]))
    with atomic_file(out) as file:
        file.write(page.encode(errors="replace"))
    return out


def _page(runs: Sequence[RunRecord], table: list[dict[str, Any]], title: str | None, own: Mapping[str, Content]) -> str:
    title = escape(title or (runs[0].name if len(runs) == 1 else f"{len(runs)} runs"))
    # Runs of different kinds, such as two stages, share neither config keys nor axes.
    kinds: dict[tuple[str, ...], list[RunRecord]] = {}
    for run in runs:
        kinds.setdefault(tuple(sorted({key.split(".")[0] for key in run.config})), []).append(run)
    sections = [f"<h2>{escape(heading)}</h2>{_content(heading, content)}" for heading, content in own.items()]
    titled = len(kinds) > 1 or bool(own)
    sections += [_section(group, table if len(kinds) == 1 else compare(group), titled) for group in kinds.values()]
    body = "".join(f'<section id="s{number}">{section}</section>' for number, section in enumerate(sections))
    if len(kinds) > 2:
        names = [*own, *(group[0].name for group in kinds.values())]
        links = (f'<a href="#s{number}">{escape(name)}</a>' for number, name in enumerate(names))
        body = f"<nav>{' · '.join(links)}</nav>{body}"
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f"<style>{Path(__file__).with_name('style.css').read_text()}</style><h1>{title}</h1>{body}</html>"
    )


def _content(heading: str, content: Content) -> str:
    if isinstance(content, str):
        return "".join(f"<p>{escape(paragraph)}</p>" for paragraph in content.split("\n\n"))
    if isinstance(content, Image):
        return _image(content.data, "png", heading, "pixels")
    columns = list(dict.fromkeys(name for row in content for name in row))
    return _table(columns, ([row.get(name) for name in columns] for row in content))


def _section(runs: Sequence[RunRecord], table: list[dict[str, Any]], titled: bool) -> str:
    parts = [f"<h2>{escape(', '.join(run.name for run in runs))}</h2>" if titled else ""]
    parts.append(_table(table[0], (row.values() for row in table)))
    finals = [run.results.get("metrics", {}) for run in runs]
    if names := dict.fromkeys(name for final in finals for name in final):
        names = {name: None for name in names if name.startswith("eval/")} or names
        rows = ([name, *(final.get(name) for final in finals)] for name in names)
        parts += ["<h3>Results at the last step</h3>", _table(["", *(run.name for run in runs)], rows)]
    if pictures := [figure for run in runs for figure in _media(run, len(runs) == 1)]:
        parts += ["<h3>Media</h3>", f'<div class="grid wide">{"".join(pictures)}</div>']
    metrics = {name for run in runs for row in run.rows for name in row} - {"step"}
    ordered = sorted(metrics, key=lambda name: (name.startswith("time/"), "loss" not in name, name))
    curves = (_figure(name, _image(plot_metric(name, runs), "svg+xml", name)) for name in ordered)
    parts += ["<h3>Curves</h3>", _legend(runs) if len(runs) > 1 else "", f'<div class="grid">{"".join(curves)}</div>']
    parts.append("<h3>Config</h3>")
    for run in runs:
        parts.append(f"<details><summary>{escape(run.name)}</summary><pre>{escape(run.config_text)}</pre></details>")
    return "\n".join(parts)


def _legend(runs: Sequence[RunRecord]) -> str:
    keys = (f'<span class="key" style="background:{COLOURS[i % len(COLOURS)]}"></span>' for i in range(len(runs)))
    entries = (f"<span>{key}{escape(run.name)}</span>" for key, run in zip(keys, runs, strict=True))
    return f'<p class="legend">{" ".join(entries)}</p>'


def _media(run: RunRecord, alone: bool) -> Iterable[str]:
    # Names without a group, such as samples, come before diagnostics such as entropy/prefix.
    for name, files in sorted(list_media(run.folder).items(), key=lambda item: "/" in item[0]):
        *earlier, last = sorted(files)
        body, stride = _picture(files[last], name), max(1, -(-len(earlier) // EARLIER_PICTURES))
        if alone and earlier:
            past = "".join(_figure(f"step {step}", _picture(files[step], name)) for step in earlier[::stride])
            body += f"<details><summary>earlier steps</summary>{past}</details>"
        yield _figure(f"{name}, step {last}" if alone else f"{run.name}: {name}, step {last}", body)


def _picture(path: Path, name: str) -> str:
    with reading(path, "an image"), PIL.Image.open(path) as image:
        small = image.width < 560  # Shown enlarged, where smoothing would hide what the model drew.
    return _image(path.read_bytes(), path.suffix[1:], name, "pixels" if small else "")


def _image(data: bytes, kind: str, name: str, style: str = "") -> str:
    return (
        f'<img class="{style}" alt="{escape(name)}" src="data:image/{kind};base64,{base64.b64encode(data).decode()}">'
    )


def _figure(caption: str, body: str) -> str:
    return f"<figure><figcaption>{escape(caption)}</figcaption>{body}</figure>"


def _table(header: Iterable[Any], rows: Iterable[Iterable[Any]]) -> str:
    def line(tag: str, cells: Iterable[Any]) -> str:
        texts = ("" if cell is None else f"{cell:.5g}" if isinstance(cell, float) else str(cell) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    return f'<div class="scroll"><table>{line("th", header)}{"".join(line("td", row) for row in rows)}</table></div>'
