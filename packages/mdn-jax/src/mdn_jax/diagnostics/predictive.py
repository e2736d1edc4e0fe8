"""Prior and posterior predictive checks, which set real observations beside what the simulator makes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from mdn_jax.config import DataConfig
from mdn_jax.data import folders
from mdn_jax.data.proposals import draw_prior, with_thetas
from mdn_jax.data.rows import Rows, as_rows, plain_rows, take
from mdn_jax.data.supports import default_names
from mdn_jax.data.tasks import Task
from mdn_jax.data.workers import run_chunks, split_into_chunks
from mdn_jax.diagnostics.figures import BLUE, ORANGE, tidy, titled_figure
from mdn_jax.inference import arviz_groups
from mdn_jax.inference.draws import Draws, find_position
from mdn_jax.models.observations import by_name
from trainkeel.errors import UserError
from trainkeel.seeding import derive_seed

MAX_SIMULATIONS, MAX_PANELS = 10**6, 6
ALIKE = 30  # Columns share one panel if their spreads differ by less than this factor, or if there are many.


@dataclass(frozen=True)
class Predictions:
    """What the simulator makes of θ from the prior and from the posterior, beside the observations.

    x is [p] or [n, p]. NaN marks a missing cell, a row beyond an observation's last, and a failed simulation.

    Args:
        observed: The observations, [observations, ...].
        prior_theta: The draws from the prior, [simulations, d].
        prior: Their x, [simulations, ...].
        posterior: The x of the first posterior draws, [observations, simulations, ...], or None without draws.
        draws: The posterior draws, or None.
        names: The name of each parameter.
        labels: The label of each observation.
        columns: The names of the columns of x, if they are known.
        exchangeable: Whether x is a set, whose rows are then compared in the order of their sizes.
    """

    observed: NDArray[Any]
    prior_theta: NDArray[Any]
    prior: NDArray[Any]
    posterior: NDArray[Any] | None
    draws: Draws | None
    names: tuple[str, ...]
    labels: tuple[str, ...]
    columns: tuple[str, ...]
    exchangeable: bool = False

    def shares_below(self) -> NDArray[np.float64]:
        """Place each observed cell among its predictions: the posterior's if there are draws, or else the prior's.

        Returns:
            The share of predictions below it, with ties counted as half, [observations, ...]. A value near 0 or 1 marks
            a cell that the model does not reproduce.
        """
        predictions = [self.prior] * len(self.observed) if self.posterior is None else self.posterior
        pairs = [_aligned(*pair, self.exchangeable) for pair in zip(self.observed, predictions, strict=True)]
        observed, predicted = np.stack([own[None] for own, _ in pairs]), np.stack([own for _, own in pairs])
        with np.errstate(invalid="ignore"):
            below = (predicted < observed).sum(1) + 0.5 * (predicted == observed).sum(1)
            return np.asarray(below / np.isfinite(predicted + observed).sum(1))

    def to_arviz(self) -> Any:
        """Convert to ArviZ's groups `prior`, `prior_predictive` and `observed_data`, and the posterior's two.

        Returns:
            A `DataTree` under ArviZ 1, and an `InferenceData` before it. `posterior` has the draws that were simulated.
        """

        def for_each(array: Any) -> Any:
            return np.broadcast_to(array, (len(self.observed), *array.shape))

        groups = {"observed_data": {"x": self.observed}}
        stages = {"prior": (for_each(self.prior_theta), for_each(self.prior))}
        if self.draws is not None and self.posterior is not None:
            stages["posterior"] = self.draws.values[:, : self.posterior.shape[1]], self.posterior
        for stage, (theta, x) in stages.items():
            groups[stage] = arviz_groups.parameter_group(theta, self.names)
            groups[f"{stage}_predictive"] = {"x": x.swapaxes(0, 1)[None]}
        return arviz_groups.to_arviz(groups, self.labels, self.columns, self.draws.probabilities if self.draws else {})


def predict(task: Task, observed: Any, *, simulations: int = 500, seed: int = 0) -> Predictions:
    """Run the simulator for a predictive check.

    Args:
        task: The prior and the simulator.
        observed: The result of `infer`, for both checks. Or observations, for a check of the prior before training.
        simulations: The number of simulations from the prior, and from the posterior of each observation.
        seed: The seed of the simulations.

    Returns:
        The predictions, which `plot_predictions` draws.

    Raises:
        UserError: If the task's parameters or x are not those of the observations, or all simulations fail.
    """
    if not isinstance(task, Task):
        raise UserError(f"predict takes an mdn_jax.Task, not a {type(task).__name__}")
    draws = observed if isinstance(observed, Draws) else None
    if not 0 < simulations * (1 + len(draws.labels) if draws else 1) <= MAX_SIMULATIONS:
        raise UserError(f"a predictive check runs 1 to {MAX_SIMULATIONS:,} simulations; ask for fewer")
    prior_theta = draw_prior(task, simulations, derive_seed(seed, "prior predictive"))
    names = tuple(task.parameters) or (draws.names if draws else default_names(prior_theta.shape[1]))
    if draws and (len(draws.names) != prior_theta.shape[1] or draws.names not in (names, default_names(len(names)))):
        raise UserError(f"the task has other parameters than the draws, which are of {', '.join(draws.names)}")
    columns = tuple(task.observations) or (draws.columns if draws else ())
    arrays = [_simulate(task, prior_theta, derive_seed(seed, "prior"))]
    x = draws.x if draws else by_name(observed, columns, "the observation") if columns else observed
    x = plain_rows(x, "the observation") if arrays[0].ndim == 3 else Rows(plain_rows(x, "the observation").values)
    x = _as_array(x if x.values.ndim >= arrays[0].ndim else take(x, None))
    if x.ndim != arrays[0].ndim or x.shape[-1] != arrays[0].shape[-1]:
        raise UserError(f"the simulator returns x of shape {arrays[0].shape[1:]}, but the observed is {x.shape[1:]}")
    for i, theta in enumerate(draws.values[:, :simulations] if draws else ()):
        arrays.append(_simulate(task, theta.astype(np.float64), derive_seed(seed, "posterior", i)))
    x, prior, *posterior = _padded([x, *arrays])
    labels = draws.labels if draws else tuple(map(str, range(len(x))))
    stacked = np.stack(posterior) if draws else None
    return Predictions(x, prior_theta, prior, stacked, draws, names, labels, columns, task.summary == "set")


def _simulate(task: Task, thetas: NDArray[np.float64], seed: int) -> NDArray[np.float64]:
    """Return the x of each θ, with NaN for one that fails."""
    size = DataConfig.chunk
    chunks = run_chunks(with_thetas(task, thetas), seed, size, split_into_chunks(len(thetas), size))
    _, x, rows = folders.join([folders.pack(*chunk, task.summary) for chunk in chunks], "the predictive check")
    x = _as_array(as_rows(x))
    everyone = np.full((len(thetas), *x.shape[1:]), np.nan)
    everyone[rows] = x
    return everyone


def _as_array(x: Rows) -> NDArray[np.float64]:
    """Put NaN into hidden rows, and order a sequence by time."""
    values = np.where(True if x.mask is None else np.asarray(x.mask)[..., None], x.values, np.nan)
    if x.times is not None:
        times = np.where(np.isnan(values).all(-1), np.inf, x.times)
        values = np.take_along_axis(values, times.argsort(-1)[..., None], -2)
    return values


def _aligned(observed: NDArray[Any], predicted: NDArray[Any], exchangeable: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    """Make a set [n, p] comparable with predictions [simulations, n, p]: cut them to as many values, and sort both."""
    if not exchangeable:
        return observed, predicted
    present, wanted = np.isfinite(predicted), np.isfinite(observed).sum(0)
    kept = present & (present.cumsum(1) <= wanted) & (present.sum(1, keepdims=True) >= wanted)
    return np.sort(observed, 0), np.sort(np.where(kept, predicted, np.nan), 1)


def _padded(arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """Give arrays [N, n, p] one number of rows."""
    n = max(array.shape[1] for array in arrays)
    widths = ([(0, 0), (0, n - array.shape[1]), *[(0, 0)] * (array.ndim - 2)] for array in arrays)
    return [np.pad(array, width, constant_values=np.nan) for array, width in zip(arrays, widths, strict=True)]


def plot_predictions(predictions: Predictions, observation: int | str = 0) -> Figure:
    """Plot an observation over the bands that hold 50% and 95% of its predictions.

    Args:
        predictions: The result of `predict`.
        observation: Which observation to show, by its position or its label.

    Returns:
        The Matplotlib figure. A set or a sequence gets a row of panels for each of its first six columns.

    Raises:
        UserError: If there is no such observation.
    """
    i = find_position(predictions.labels, observation)
    stages = {"Prior": predictions.prior}
    if predictions.posterior is not None:
        stages["Posterior"] = predictions.posterior[i]
    observed = predictions.observed[i]
    columns = predictions.columns or [f"x_{j}" for j in range(observed.shape[-1])]
    panels = min(len(columns), MAX_PANELS) if observed.ndim == 2 else 1
    title = f"Observation {predictions.labels[i]} in orange, over the central 50% and 95% of the predictions"
    figure = titled_figure(5.5 * len(stages), 1.2 + 2.6 * panels, title)
    for (j, k), axes in np.ndenumerate(figure.subplots(panels, len(stages), squeeze=False)):
        stage, predicted = list(stages.items())[k]
        if observed.ndim == 2:
            _draw_bands(axes, *(part[..., j] for part in _aligned(observed, predicted, predictions.exchangeable)))
            axes.set_xlabel("rank" if predictions.exchangeable else "row")
            axes.set_ylabel(columns[j], parse_math=False)
        else:
            _draw_columns(axes, observed.ravel(), predicted.reshape(len(predicted), -1), columns)
        axes.set_title(f"{stage} predictions" if j == 0 else "", fontsize=9)
        tidy(axes)
    return figure


def _draw_columns(axes: Any, observed: Any, predicted: Any, columns: Any) -> None:
    """Draw the columns side by side. If they are few and of unlike sizes, each gets its own units."""
    spreads = np.nanstd(predicted, 0)
    if len(observed) <= 10 and spreads.max() > ALIKE * np.median(spreads):
        centres, spreads = np.nanmedian(predicted, 0), np.where(spreads > 0, spreads, 1)
        observed, predicted = (observed - centres) / spreads, (predicted - centres) / spreads
        axes.set_ylabel("deviations from the predicted median")
    _draw_bands(axes, observed, predicted)
    ticks = range(0, len(observed), len(observed) // 21 + 1)
    axes.set_xticks(ticks, [columns[j % len(columns)] for j in ticks], rotation=60, ha="right", parse_math=False)


def _draw_bands(axes: Any, observed: Any, predicted: Any) -> None:
    places = np.flatnonzero(np.isfinite(predicted).any(0))
    bands = np.nanquantile(predicted[:, places], [0.025, 0.25, 0.75, 0.975], 0).reshape(4, len(places))
    for low, high, alpha in ((bands[0], bands[3], 0.2), (bands[1], bands[2], 0.45)):
        axes.bar(places, high - low, width=0.9, bottom=low, color=BLUE, alpha=alpha, linewidth=0)
    axes.plot(observed, "o", color=ORANGE, markersize=4)
    axes.use_sticky_edges = False
