"""The figures in a run's report."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

MODELLED, NORMAL, REAL = "#2563eb", "#94a3b8", "#ea580c"


def kl_figure(groups: Sequence[float], channels: Sequence[float], modelled: int) -> Figure:
    """Plot the KL of each latent group and channel. The score-based prior models the first `modelled` groups."""
    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    figure.suptitle("KL to N(0, 1); blue is what a score prior models", fontsize=10)
    left, right = figure.subplots(1, 2, width_ratios=(1, 2))
    for axes, values, name in ((left, groups, "group"), (right, channels, "channel")):
        blue = modelled * len(values) // len(groups)
        axes.bar(range(len(values)), values, color=[MODELLED] * blue + [NORMAL] * (len(values) - blue))
        axes.set(xlabel=f"{name}, coarsest first", ylabel="nats", xlim=(-1, len(values)))
        axes.set_xticks([x for x in MaxNLocator(6, integer=True).tick_values(0, len(values)) if x < len(values)])
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def scatter_figure(real: np.ndarray, samples: np.ndarray) -> Figure:
    """Plot held-out and sampled latents [N, D] on their first two coordinates, or as histograms if D is 1."""
    figure = Figure(figsize=(5.6, 4), layout="constrained")
    axes = figure.subplots()
    for points, colour, name in ((real, REAL, "held out"), (samples, MODELLED, "samples")):
        if points.shape[1] == 1:
            axes.hist(points[:, 0], 40, density=True, histtype="step", color=colour, label=name)
        else:
            axes.scatter(points[:, 0], points[:, 1], 6, colour, alpha=0.5, linewidths=0, label=name)
    axes.set(xlabel="element 0", ylabel="density" if real.shape[1] == 1 else "element 1")
    axes.legend(frameon=False, markerscale=2)
    return figure
