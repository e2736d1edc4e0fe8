"""What the figures share. They need no display, and a user's names are never read as TeX."""

import textwrap
from typing import Any

from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, GREY = "#2563eb", "#ea580c", "#16a34a", "#d4d4d8"


def titled_figure(width: float, height: float, title: str) -> Figure:
    figure = Figure(figsize=(width, height), dpi=110, layout="constrained")
    figure.suptitle(textwrap.fill(title, int(12 * width), max_lines=5), fontsize=10, parse_math=False)
    return figure


def tidy(axes: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
