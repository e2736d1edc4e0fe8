"""A metric's curves as an SVG picture."""

import io
from collections.abc import Sequence

import numpy as np

from trainkeel.report.runs import RunRecord

COLOURS = "#2563eb #ea580c #16a34a #dc2626 #9333ea #0891b2 #db2777 #65a30d #78716c #ca8a04".split()  # noqa: SIM905
MAX_POINTS = 400


def plot_metric(name: str, runs: Sequence[RunRecord]) -> bytes:
    """Return an SVG plot of one metric, with a curve for each run."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    with rc_context({"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(4, 2.4))
        axes = figure.add_axes((0.16, 0.18, 0.8, 0.75))
        for index, run in enumerate(runs):
            points = np.array([(row["step"], row[name]) for row in run.rows if isinstance(row.get(name), int | float)])
            if len(points) > MAX_POINTS:
                points = np.array([part.mean(0) for part in np.array_split(points, MAX_POINTS)])
            if len(points):
                colour, marker = COLOURS[index % len(COLOURS)], "o" if len(points) < 20 else ""
                axes.plot(*points.T, color=colour, marker=marker, markersize=3, linewidth=1.3)
        low, high = axes.dataLim.intervaly
        if "loss" in name and 0 < low < high / 20:
            axes.set_yscale("log")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlabel("step")
        axes.grid(alpha=0.25)
        file = io.BytesIO()
        figure.savefig(file, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return file.getvalue()
