"""Figures of draws and of calibration. They need no display, and names are never read as TeX."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from mdn_jax.diagnostics.assessment import Assessment
from mdn_jax.diagnostics.statistics import central_coverage

BLUE, ORANGE, GREEN, GREY = "#2563eb", "#ea580c", "#16a34a", "#d4d4d8"
MAX_CORNER, MAX_PANELS = 6, 20


def _figure(width: float, height: float, title: str) -> Figure:
    figure = Figure(figsize=(width, height), dpi=110, layout="constrained")
    figure.suptitle(textwrap.fill(title, int(12 * width), max_lines=5), fontsize=10, parse_math=False)
    return figure


def _tidy(axes: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)


def _bins(values: Any, marks: list[float]) -> Any:
    """Return histogram edges that span the values and the marks. A small count gets one bin for each number."""
    ends = [*np.quantile(values, [0.002, 0.998]), *marks]
    low, high = min(ends), max(ends)
    if (values == np.floor(values)).all() and high - low < 80:
        return np.arange(np.floor(low) - 0.5, high + 1)
    pad = 0.04 * (high - low) or 0.5
    return np.linspace(low - pad, high + pad, 71)


def plot_corner(draws: Any, names: Sequence[str], truth: Any = None, title: str = "Posterior draws") -> Figure:
    """Plot histograms of the first six parameters, and of each pair of them.

    Args:
        draws: The draws for one observation, [n, d].
        names: The name of each parameter.
        truth: The true parameters to mark, [d].
        title: The figure's title.

    Returns:
        The Matplotlib figure.
    """
    draws, d = np.asarray(draws, np.float64), min(len(names), MAX_CORNER)
    size = max(5.5, 1.5 * d)
    title += f" ({d} of {len(names)} parameters)" if d < len(names) else ""
    figure = _figure(size, size if d > 1 else 3.5, title)
    bins = [_bins(draws[:, j], [] if truth is None else [truth[j]]) for j in range(d)]
    for (i, j), axes in np.ndenumerate(figure.subplots(d, d, squeeze=False)):
        if j > i:
            axes.remove()
            continue
        if i == j:
            axes.hist(draws[:, j], bins[j], color=BLUE, histtype="stepfilled")
            axes.set_yticks([])
        else:
            axes.hist2d(draws[:, j], draws[:, i], (bins[j], bins[i]), cmap="Blues", cmin=1, vmin=-2)
            axes.tick_params(labelleft=j == 0)
            axes.set_ylabel(names[i] if j == 0 else "", parse_math=False)
        if truth is not None and i == j:
            axes.axvline(truth[j], color=ORANGE)
        elif truth is not None:
            axes.plot(truth[j], truth[i], "+", color=ORANGE, markersize=11, markeredgewidth=2)
        axes.set_xlim(bins[j][0], bins[j][-1])
        axes.tick_params(labelbottom=i == d - 1)
        axes.set_xlabel(names[j] if i == d - 1 else "", parse_math=False)
        _tidy(axes)
    return figure


def plot_ranks(assessment: Assessment) -> Figure:
    """Plot each parameter's SBC histogram.

    The grey band holds all bins of a calibrated parameter at least 95 times in 100.

    Args:
        assessment: The result of `assess`.

    Returns:
        The Matplotlib figure, with the first 20 parameters.
    """
    count, total = assessment.marginal.shape
    d, bins = min(total, MAX_PANELS), int(np.clip(count // 40, 4, 20))
    columns = min(d, 4 if d > 6 else 3)
    rows = math.ceil(d / columns)
    guide = "Flat is calibrated, a valley overconfident, a hill underconfident, a slope biased."
    note = f" The first {d} of {total}." if d < total else ""
    figure = _figure(max(6, 2.2 * columns), 1.0 + 1.8 * rows, f"Ranks of the true values. {guide}{note}")
    band = stats.binom.interval(1 - 0.05 / bins, count, 1 / bins)
    for j, name in enumerate(assessment.names[:d]):
        axes = figure.add_subplot(rows, columns, j + 1)
        axes.axhspan(*band, color=GREY, zorder=0)
        axes.hist(assessment.marginal[:, j], bins, range=(0, 1), color=BLUE, alpha=0.7, rwidth=0.9)
        axes.set_xlim(0, 1)
        axes.set_xlabel(name, parse_math=False)
        _tidy(axes)
    return figure


def plot_coverage(assessment: Assessment) -> Figure:
    """Plot empirical against nominal coverage, under the verdict.

    The grey band holds the whole of a calibrated curve 95 times in 100.

    Args:
        assessment: The result of `assess`.

    Returns:
        The Matplotlib figure.
    """
    figure, levels = _figure(6, 5.5, f"Verdict: {assessment.verdict}"), np.linspace(0, 1, 101)
    axes, margin = figure.subplots(), stats.kstwo.isf(0.05, len(assessment.marginal))
    axes.fill_between(levels, levels - margin, levels + margin, color=GREY, label="calibrated (95% band)")
    lines = axes.plot(levels, central_coverage(assessment.marginal, levels), color=BLUE, linewidth=1, alpha=0.8)
    lines[0].set_label("each parameter's central intervals")
    for u, colour, label in ((assessment.joint, ORANGE, "joint density regions"), (assessment.tarp, GREEN, "TARP")):
        if u is not None:
            axes.plot(levels, (u <= levels[:, None]).mean(1), color=colour, label=label)
    axes.text(0.95, 0.05, "overconfident", horizontalalignment="right", color="#52525b")
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="nominal coverage", ylabel="empirical coverage")
    axes.legend(frameon=False, fontsize=9, loc="upper left")
    _tidy(axes)
    return figure
