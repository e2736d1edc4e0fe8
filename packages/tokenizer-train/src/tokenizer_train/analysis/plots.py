"""Bar charts over token positions."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLOURS = ("#3b75af", "#ef8636")
MAX_SPACED = 100  # With more positions, gaps and half-width bars are about a pixel wide and show as stripes.


def bar_figure(series: Mapping[str, ArrayLike], title: str, ylabel: str, limit: ArrayLike | None = None) -> "Figure":
    """Draw a bar chart over token positions, 640×300 pixels in size.

    Args:
        series: One or two series of heights, by name. A NaN or masked value leaves a gap.
        title: The title.
        ylabel: The label of the y axis.
        limit: The height of a dashed line that marks log K, as one number or as one for each position.
    """
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    if not 1 <= len(series) <= len(COLOURS):
        raise ValueError(f"expected one or two series, got {len(series)}")
    heights = {name: np.ma.asarray(values, np.float64).filled(np.nan).ravel() for name, values in series.items()}
    length = max(1, *map(len, heights.values()))
    figure = Figure(figsize=(6.4, 3.0), dpi=100)
    axes = figure.add_axes((0.135, 0.16, 0.84, 0.73))  # A layout engine would draw everything twice.
    top = _draw_bars(axes, heights, length)
    if limit is not None:
        line = np.broadcast_to(np.asarray(limit, np.float64), length)
        edges = np.arange(length + 1) - 0.5
        axes.stairs(line, edges, baseline=None, color="#444444", linestyle="--", linewidth=1, label="log K")
        top = max(top, line[np.isfinite(line)].max(initial=0))
    legend = len(heights) > 1 or limit is not None
    axes.set_xlim(-0.5, length - 0.5)
    axes.set_ylim(0, (top or 1) * (1.2 if legend else 1.05))  # This leaves room for the legend above the bars.
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.set_title(title, fontsize=11)
    axes.set(xlabel="token position", ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    if legend:
        axes.legend(loc="upper right", ncols=3, frameon=False, fontsize=9, borderaxespad=0)
    return figure


def _draw_bars(axes: "Axes", heights: Mapping[str, NDArray[np.float64]], length: int) -> float:
    """Draw the bars side by side if there is room, else with the lower in front. Return the greatest height."""
    from matplotlib.collections import PolyCollection
    from matplotlib.patches import Rectangle

    spaced = length <= MAX_SPACED
    width = 0.8 / len(heights) if spaced else 1.0
    bars = []
    for index, (name, values) in enumerate(heights.items()):
        left = index * width - 0.4 if spaced else -0.5
        bars += [(y, x + left, COLOURS[index]) for x, y in enumerate(values.tolist()) if np.isfinite(y)]
        axes.add_patch(Rectangle((0, 0), 0, 0, facecolor=COLOURS[index], label=name))  # The legend's entry.
    bars.sort(reverse=True)
    corners = [[(x, 0), (x, y), (x + width, y), (x + width, 0)] for y, x, _ in bars]
    # One collection draws many times faster than the patch per bar of `Axes.bar`.
    axes.add_collection(PolyCollection(corners, facecolors=[colour for *_, colour in bars], linewidths=0))
    return max(float(bars[0][0]), 0.0) if bars else 0.0
