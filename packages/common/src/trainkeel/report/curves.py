"""A metric's curves as an SVG picture."""

import io
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from trainkeel.report.axis import Points, axis_label, series
from trainkeel.report.seeds import Setting

COLOURS = "#2563eb #ea580c #16a34a #dc2626 #9333ea #0891b2 #db2777 #65a30d #78716c #ca8a04".split()  # noqa: SIM905
GREY = "#d6d3d1"
MAX_POINTS = 400
MARKED_POINTS = 20  # A curve with fewer points shows each of them.


def plot_metric(name: str, settings: Sequence[Setting], against: str, others: Sequence[Setting] = ()) -> bytes:
    """Return an SVG plot of one metric, with a colour for each of `settings`, over the grey curves of the `others`."""
    coloured = [*((each, GREY) for each in others), *zip(settings, COLOURS, strict=False)]
    return _plot(name, against, tuple(_Line.of(name, setting, against, colour) for setting, colour in coloured))


class _Line(NamedTuple):
    """A setting's curves, in a form that can be a cache's key."""

    curves: tuple[bytes, ...]  # The `Points` of each seed that has logged the metric.
    colour: str
    has_seeds: bool

    @classmethod
    def of(cls, name: str, setting: Setting, against: str, colour: str) -> Self:
        curves = [_thinned(points) for run in setting.runs if len(points := series(name, run, against))]
        return cls(tuple(curve.tobytes() for curve in curves), colour, len(setting.runs) > 1)


@lru_cache(maxsize=256)  # Plotting is most of a report's time, and a page that is written again repeats most plots.
def _plot(name: str, against: str, lines: tuple[_Line, ...]) -> bytes:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    with rc_context({"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(4, 2.4))
        axes = figure.add_axes((0.16, 0.18, 0.8, 0.75))
        for line in lines:
            curves = [np.frombuffer(data).reshape(-1, 2) for data in line.curves]
            if len(curves) > 1:
                _draw_seeds(axes, curves, line.colour)
            elif curves:
                _draw(axes, curves[0], line.colour, faint=line.has_seeds)
        low, high = axes.dataLim.intervaly
        if "loss" in name and 0 < low < high / 20:
            axes.set_yscale("log")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=against == "step"))
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if against != "time" else "{x:g}")
        axes.set_xlabel(axis_label(against), parse_math=False)
        axes.grid(alpha=0.25)
        file = io.BytesIO()
        figure.savefig(file, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return file.getvalue()


def mean_curve(curves: Sequence[Points]) -> NDArray[np.float64]:
    """Average several seeds over the range that all of them cover, so that the mean does not jump where one ends.

    Returns:
        Rows of x, the mean and its standard error, [n, 3]. Each seed is interpolated at the others' values of x.
    """
    first, last = max(curve[0, 0] for curve in curves), min(curve[-1, 0] for curve in curves)
    x = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
    x = x[(first <= x) & (x <= last)]
    values = np.array([np.interp(x, *curve.T) for curve in curves])  # [seeds, n]
    return np.stack([x, values.mean(0), values.std(0, ddof=1) / np.sqrt(len(curves))], axis=1)


def _draw_seeds(axes: Any, curves: Sequence[Points], colour: str) -> None:
    """Draw the mean and its band. A seed that reaches beyond the mean is also drawn alone, faintly."""
    rows = _thinned(mean_curve(curves))
    x, mean, error = rows.T
    for curve in curves:
        if len(x) == 0 or _span(curve[:, 0]) > 1.05 * _span(x):
            _draw(axes, curve, colour, faint=True)
    if len(x) == 1:
        axes.errorbar(x, mean, error, color=colour, capsize=3, linewidth=1)
    else:
        axes.fill_between(x, mean - error, mean + error, color=colour, alpha=0.2, linewidth=0)
    _draw(axes, rows[:, :2], colour, interpolated=len(x) > max(map(len, curves)))


def _draw(axes: Any, points: Points, colour: str, faint: bool = False, interpolated: bool = False) -> None:
    style = {"linewidth": 0.6, "markersize": 2, "alpha": 0.45} if faint else {"linewidth": 1.3, "markersize": 3}
    axes.plot(*points.T, color=colour, marker="o" if len(points) < MARKED_POINTS and not interpolated else "", **style)


def _span(x: NDArray[np.float64]) -> float:
    return float(x[-1] - x[0])


def _thinned(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    """Average neighbouring rows until at most `MAX_POINTS` are left."""
    return rows if len(rows) <= MAX_POINTS else np.array([part.mean(0) for part in np.array_split(rows, MAX_POINTS)])
