"""The corner plot: each parameter's histogram, and each pair's density with its contours."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.mathtext import MathTextParser
from scipy import ndimage

from mdn_jax.data.floats import as_floats
from mdn_jax.data.supports import Categories, default_names, encode_table
from mdn_jax.diagnostics.figures import BLUE, GREEN, ORANGE, tidy, titled_figure
from mdn_jax.inference.draws import Draws, find_position
from trainkeel.errors import UserError, suggestion

SHOWN, MOST = 6, 20  # So many parameters are shown unless others are named, and so many at most.
COLOURS = (BLUE, GREEN, "#9333ea", "#be123c", "#52525b", "#ca8a04")


def plot_corner(
    draws: Any,
    names: Sequence[str] = (),
    truth: Any = None,
    title: str = "Posterior draws",
    *,
    observation: int | str = 0,
    parameters: Sequence[str] = (),
    labels: Mapping[str, str] | Sequence[str] = (),
    contours: Sequence[float] = (0.68, 0.95),
) -> Figure:
    """Plot histograms of the parameters, and of each pair of them. `savefig` writes the figure as PNG, PDF or SVG.

    Args:
        draws: `Draws`, or the draws for one observation as an array [n, d] or a data frame. A mapping from legend
            entries to up to six of these overlays them.
        names: The name of each parameter. `Draws` have their own.
        truth: The true parameters to mark: all d, those that are shown, or a mapping by name.
        title: The figure's title.
        observation: Which observation of `Draws` to show, by its position or its label.
        parameters: The names of the parameters to show. The default is the first six.
        labels: Axis labels, by name or for the parameters that are shown, in which `$...$` is TeX.
        contours: The share of the draws that each contour encloses.

    Returns:
        The Matplotlib figure.

    Raises:
        UserError: If a name or the observation is unknown, the shapes differ, or a label is not valid TeX.
    """
    layers = draws if isinstance(draws, Mapping) else {"": draws}
    if not 0 < len(layers) <= len(COLOURS) or not all(0 < share < 1 for share in contours):
        raise UserError(f"a corner plot takes 1 to {len(COLOURS)} sets of draws, and contours between 0 and 1")
    layers = {key: _from_frame(layer) if hasattr(layer, "iloc") else layer for key, layer in layers.items()}
    described = next((layer for layer in layers.values() if isinstance(layer, Draws)), None)
    samples = [_sample_of(layer, observation, described) for layer in layers.values()]
    own_names = described.names if described else default_names(samples[0].shape[-1])
    names = list(names if len(names) else own_names)
    if any(sample.shape[1:] != (len(names),) for sample in samples):
        raise UserError(f"expected draws [n, {len(names)}], got {', '.join(str(sample.shape) for sample in samples)}")
    labels = _by_name(labels, names, parameters, "labels")
    marked = _by_name(() if truth is None else truth, names, parameters, "truth")
    _check_names([*parameters, *labels, *marked], names, labels)
    categories = {name: list(own) for name, own in described.probabilities.items()} if described else {}
    marked = encode_table(marked, {name: Categories(own) for name, own in categories.items()})
    truth = as_floats([marked.get(name, np.nan) for name in names], "truth") if marked else None
    shown = [names.index(name) for name in parameters][:MOST] or list(range(min(len(names), SHOWN)))
    d, size = len(shown), max(5.5, 1.5 * len(shown))
    title += f" ({d} of {len(names)} parameters)" if d < len(parameters or names) else ""
    figure = titled_figure(size, size if d > 1 else 3.5, title)
    bins = {j: _bins([sample[:, j] for sample in samples], [] if truth is None else [truth[j]]) for j in shown}
    for (row, column), axes in np.ndenumerate(figure.subplots(d, d, squeeze=False)):
        i, j = shown[row], shown[column]
        if column > row:
            axes.remove()
            continue
        for sample, colour in zip(samples, COLOURS, strict=False):
            if row == column:
                style: Any = {"rwidth": 0.8} if names[j] in categories else {"histtype": "stepfilled"}
                style = style if len(samples) == 1 else {"histtype": "step"}
                axes.hist(sample[:, j], bins[j], density=True, color=colour, **style)
            else:
                _draw_pair(axes, sample[:, [j, i]], (bins[j], bins[i]), colour, contours, alone=len(samples) == 1)
        if truth is not None and row == column:
            axes.axvline(truth[j], color=ORANGE)
        elif truth is not None:
            axes.plot(truth[j], truth[i], "+", color=ORANGE, markersize=11, markeredgewidth=2)
        for axis, k, outer in ((axes.xaxis, j, row == d - 1), (axes.yaxis, i, column == 0 < row)):
            if own := categories.get(names[k]):
                axis.set_ticks(range(len(own)), own, parse_math=False)
            axis.set_label_text(labels.get(names[k], names[k]) if outer else "", parse_math=names[k] in labels)
        axes.set_xlim(bins[j][0], bins[j][-1])
        if row == column:
            axes.set_yticks([])
        else:
            axes.set_ylim(bins[i][0], bins[i][-1])
        axes.tick_params(labelbottom=row == d - 1, labelleft=column == 0)
        tidy(axes)
    if isinstance(draws, Mapping):
        handles = [Line2D([], [], color=colour) for colour in COLOURS[: len(layers)]]
        legend = figure.legend(handles, list(map(str, layers)), bbox_to_anchor=(1, 0.92), frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def _from_frame(frame: Any) -> Draws:
    """Return a data frame of one observation's draws as `Draws`, with its categorical columns numbered."""
    if frame.ndim != 2 or ("observation" in frame.index.names and len(frame.index.unique("observation")) > 1):
        raise UserError("a corner plot takes a data frame of one observation's draws; choose one with .loc")
    columns = {str(name): column for name, column in frame.items()}
    shares = {
        name: own.value_counts(normalize=True, sort=False) for name, own in columns.items() if hasattr(own, "cat")
    }
    values = np.column_stack(
        [as_floats(own.cat.codes if name in shares else own, name) for name, own in columns.items()]
    )
    probabilities = {name: {str(label): np.array([p]) for label, p in own.items()} for name, own in shares.items()}
    return Draws(values[None], tuple(columns), ("0",), None, probabilities=probabilities)


def _by_name(values: Any, names: Sequence[str], shown: Sequence[str], what: str) -> dict[str, Any]:
    """Name values that are given for all parameters, for those that are `shown`, or already by name."""
    if hasattr(values, "keys"):
        return dict(values)
    if len(values) not in (0, len(names), len(shown)):
        raise UserError(f"{what} needs one entry for each of {', '.join(shown or names)}; got {len(values)}")
    return dict(zip(shown if len(values) == len(shown) else names, values, strict=False))


def _sample_of(layer: Any, observation: int | str, described: Draws | None) -> Any:
    """Return one layer's draws, [n, d], with the parameters in the order of `described`."""
    if not isinstance(layer, Draws):
        return as_floats(layer, "draws")
    if described is None or set(layer.names) != set(described.names):
        raise UserError(f"draws of different parameters cannot be overlaid: one has {', '.join(layer.names)}")
    i = find_position(layer.labels, observation)
    return np.column_stack([layer[name][i] for name in described.names]).astype(np.float64)


def _check_names(used: Sequence[str], names: Sequence[str], labels: Mapping[str, str]) -> None:
    for name in used:
        if name not in names:
            raise UserError(f"there is no parameter {name}; {suggestion(name, names)}")
    for name, label in labels.items():
        try:
            MathTextParser("path").parse(label)
        except ValueError:
            raise UserError(f"the label of {name} is not TeX that Matplotlib can read: {label}") from None


def _bins(columns: list[Any], marks: list[float]) -> Any:
    """Return histogram edges that span the columns and the marks. A small count gets one bin for each number."""
    ends = [*(end for column in columns for end in np.quantile(column, [0.002, 0.998])), *marks]
    low, high = np.nanmin(ends), np.nanmax(ends)
    if all((column == np.floor(column)).all() for column in columns) and high - low < 80:
        return np.arange(np.floor(low) - 0.5, high + 1)
    pad = 0.04 * (high - low) or 0.5
    return np.linspace(low - pad, high + pad, 71)


def _draw_pair(axes: Any, pair: Any, bins: tuple[Any, Any], colour: str, shares: Sequence[float], alone: bool) -> None:
    """Draw the density of a pair of parameters, [n, 2]. Only draws that are `alone` are shaded."""
    counts = np.histogram2d(pair[:, 0], pair[:, 1], list(bins))[0].T
    discrete = (pair == np.floor(pair)).all(0)
    if alone:  # It is rasterised, or else a PDF would hold every cell as a shape.
        axes.pcolormesh(*bins, np.ma.masked_equal(counts, 0), cmap="Blues", vmin=-2, rasterized=True)
    elif discrete.any() or not shares:
        axes.plot(*pair[:500].T, ".", color=colour, markersize=2, alpha=0.4)
    if shares and not discrete.any():
        # The smoothing narrows as the draws grow in number and crowd into fewer cells.
        smooth = ndimage.gaussian_filter(counts, np.clip(3 * np.sqrt(np.count_nonzero(counts) / len(pair)), 0.6, 3))
        heights = np.sort(smooth.ravel())[::-1]
        enclosed = np.searchsorted(np.cumsum(heights), np.multiply(shares, heights.sum()))
        centres = [(edges[1:] + edges[:-1]) / 2 for edges in bins]
        axes.contour(*centres, smooth, np.unique(heights[enclosed]), colors=colour, linewidths=1)
