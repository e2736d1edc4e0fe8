"""The figures of calibration."""

import math

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from mdn_jax.diagnostics.assessment import Assessment
from mdn_jax.diagnostics.figures import BLUE, GREEN, GREY, ORANGE, tidy, titled_figure
from mdn_jax.diagnostics.statistics import central_coverage

MAX_PANELS = 20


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
    figure = titled_figure(max(6, 2.2 * columns), 1.0 + 1.8 * rows, f"Ranks of the true values. {guide}{note}")
    band = stats.binom.interval(1 - 0.05 / bins, count, 1 / bins)
    for j, name in enumerate(assessment.names[:d]):
        axes = figure.add_subplot(rows, columns, j + 1)
        axes.axhspan(*band, color=GREY, zorder=0)
        axes.hist(assessment.marginal[:, j], bins, range=(0, 1), color=BLUE, alpha=0.7, rwidth=0.9)
        axes.set_xlim(0, 1)
        axes.set_xlabel(name, parse_math=False)
        tidy(axes)
    return figure


def plot_coverage(assessment: Assessment) -> Figure:
    """Plot empirical against nominal coverage, under the verdict.

    The grey band holds the whole of a calibrated curve 95 times in 100.

    Args:
        assessment: The result of `assess`.

    Returns:
        The Matplotlib figure.
    """
    figure, levels = titled_figure(6, 5.5, f"Verdict: {assessment.verdict}"), np.linspace(0, 1, 101)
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
    tidy(axes)
    return figure
