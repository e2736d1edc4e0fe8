"""What a model accepts as x: its layout, the checks on concrete values, and the saved scaling."""

import logging
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from mdn_jax.data.floats import as_array
from mdn_jax.data.rows import Rows, as_rows, plain_rows, take, values_of
from mdn_jax.models.scaling import Scaling, fit_scaling
from mdn_jax.runtime.compiling import is_traced
from trainkeel.errors import UserError

log = logging.getLogger(__name__)
MARGIN = 0.25  # An observation gets a warning if it lies outside a column's scaled training range by this share of it.
FAR = "%s lies far outside the training range, so the posterior there is not to be trusted"
ALLOW_MISSING = "to allow missing cells, train with data.missing"
LIMIT = 1e3  # Scaled values are cut here, so that even an absurd observation gives finite results.


class Accepted(NamedTuple):
    """Observations that a posterior has checked, and from which it has subtracted the origin."""

    centred: Any

    def take(self, index: Any) -> "Accepted":
        return Accepted(take(self.centred, index))


def by_name(table: Any, names: tuple[str, ...], what: str) -> Any:
    """Stack the named columns of a data frame or a mapping along the last axis. An array is returned as it is."""
    if not hasattr(table, "keys"):
        return table
    keys = {str(key): key for key in table.keys()}  # noqa: SIM118
    if missing := [name for name in names if name not in keys]:
        raise UserError(f"{what} has no column {missing[0]}; the model takes {', '.join(names[:12])}")
    columns = [table[keys[name]] for name in names]
    return jnp.stack(columns, -1) if is_traced(table) else np.moveaxis(as_array(columns), 0, -1)


@dataclass(frozen=True)
class Layout:
    """The form of the observations that a model was trained on."""

    shape: tuple[int, ...]  # The shape of one observation. With rows, it is (the most rows, columns).
    names: tuple[str, ...] = ()  # The names of the columns, if training knew them.
    rows: tuple[int, int] | None = None  # The fewest and the most rows in training, or None for a fixed shape.
    timed: bool = False  # Whether the rows came with times.
    missing: bool = False  # Whether a cell may be NaN.

    @property
    def width(self) -> int:
        return self.shape[-1] if self.rows else math.prod(self.shape)

    def name(self, column: int) -> str:
        return self.names[column % len(self.names)] if self.names else f"x_{column}"

    def columns(self, x: Any) -> NDArray[Any]:
        """Return all values that are not masked, [values, width]."""
        values = np.asarray(values_of(x))
        if isinstance(x, Rows) and x.mask is not None:
            values = values[np.asarray(x.mask, bool)]
        return values.reshape(-1, self.width)

    def batch_shape(self, x: Any) -> tuple[int, ...]:
        return tuple(values_of(x).shape[: -len(self.shape)])

    def in_order(self, x: Any) -> Any:
        """Return a data frame or a mapping as an array, with its columns matched by name."""
        return by_name(x, self.names, "the observation") if self.names else x

    def check_shape(self, x: Any) -> None:
        self.accept(x, {"origin": np.zeros(self.width), "time_origin": 0}, check=False)

    def accept(self, x: Any, stats: dict[str, Any], check: bool = True) -> Any:
        """Check x, fill in its mask and times, and subtract the origin.

        Unless x is traced this is done in float64, which dates and other large offsets need.
        """
        x = self.in_order(x)
        xp: Any = jnp if is_traced(x, stats) else np
        dtype = np.float64 if xp is np else float
        if not is_traced(x):
            rows = plain_rows(x, "the observation")
            x = rows if self.rows or isinstance(x, Rows) else rows.values
        values = xp.asarray(values_of(x), dtype)
        if self.rows is None:
            if isinstance(x, Rows) or values.shape[-len(self.shape) :] != self.shape:
                got = "rows" if isinstance(x, Rows) else f"shape {values.shape}"
                raise UserError(f"the model takes observations of shape {self.shape} (after any batch axes), got {got}")
            x, centred = values, values - xp.asarray(stats["origin"]).reshape(self.shape)
        else:
            x = self._complete(as_rows(x), values, xp, dtype)
            times = xp.where(x.mask, x.times - xp.asarray(stats["time_origin"]), 0)
            centred = Rows(xp.where(x.mask[..., None], values - xp.asarray(stats["origin"]), 0), x.mask, times)
        if check and xp is np:
            self._check_values(x, stats)
        return centred

    def _complete(self, x: Rows, values: Any, xp: Any, dtype: Any) -> Rows:
        """Check the rows' shape, and return them with a mask and times. `xp` is NumPy or its JAX twin."""
        if values.ndim < 2 or values.shape[-1] != self.width or values.shape[-2] == 0:
            raise UserError(f"the model takes observations of shape (rows, {self.width}), got shape {values.shape}")
        if (x.times is not None) != self.timed:
            advice = ", as Rows(values, times=times) or in a CSV" if self.timed else ""
            trained = "with" if self.timed else "without"
            raise UserError(f"the model was trained {trained} times; give the same here{advice}")
        mask = xp.asarray(True if x.mask is None else x.mask, bool)
        times = xp.asarray(xp.arange(values.shape[-2]) if x.times is None else x.times, dtype)
        try:
            return Rows(values, xp.broadcast_to(mask, values.shape[:-1]), xp.broadcast_to(times, values.shape[:-1]))
        except ValueError:
            raise UserError(f"mask and times must have shape {values.shape[:-1]}: one entry per row") from None

    def _check_values(self, x: Any, stats: dict[str, Any]) -> None:
        """Refuse values that are not finite, and warn of those far outside the training range."""
        columns = self.columns(x)
        if (refused := np.isinf(columns) if self.missing else ~np.isfinite(columns)).any():
            row, column = np.argwhere(refused)[0]
            advice = f"; {ALLOW_MISSING}" if np.isnan(columns[row, column]) else ""
            raise UserError(f"the observation holds {columns[row, column]} in column {self.name(column)}{advice}")
        if self.missing:
            self._check_gaps(x, columns, stats)
        if self.rows:
            counts, times = x.mask.sum(-1), x.times[x.mask]
            least, most = self.rows
            if not np.isfinite(times).all():
                raise UserError("the observation holds a time that is not a finite number")
            if (counts == 0).any():
                raise UserError("an observation has no rows: its mask hides them all")
            if (odd := counts[(counts < least) | (counts > most)]).size:
                log.warning("an observation has %d rows, but training saw %d to %d", odd[0], least, most)
            start = float(stats["time_origin"]) + float(stats["time_shift"])
            far_times = times[np.abs((times - start) / float(stats["time_span"]) - 0.5) > 0.5 + MARGIN]
            if self.timed and far_times.size:
                log.warning(FAR, f"the time {far_times[0]:g}")
        centred = columns - np.asarray(stats["origin"])
        far = (centred < np.asarray(stats["low"])) | (centred > np.asarray(stats["high"]))
        if far.any():
            row, column = np.argwhere(far)[0]
            log.warning(FAR, f"{self.name(column)} = {columns[row, column]:g}")

    def _check_gaps(self, x: Any, columns: NDArray[Any], stats: dict[str, Any]) -> None:
        """Warn of missing cells of a kind that training has not seen."""
        if (new := np.flatnonzero(np.isnan(columns).any(0) & (np.asarray(stats["gaps"]) == 0))).size:
            problem = "is missing, as it never was in training, so the posterior there is not to be trusted"
            log.warning("%s %s; set data.missing above 0", self.name(int(new[0])), problem)
        present = np.isfinite(values_of(x)) & (x.mask[..., None] if self.rows else True)
        if (empty := np.flatnonzero(~present.reshape(math.prod(self.batch_shape(x)), -1).any(1))).size:
            log.warning("observation number %d has no value, so its posterior is at best the prior", empty[0] + 1)

    def scale(self, x: Any, stats: dict[str, Any]) -> Any:
        """Turn the result of `accept` into the networks' input [B, ...], with all batch axes merged into one."""
        values = values_of(x)
        flat = values.reshape(-1, values.shape[-2], self.width) if self.rows else values.reshape(-1, self.width)
        absent = jnp.isnan(flat) & self.missing  # These cells bypass the scaling, so that they spoil no gradient.
        flat = jnp.where(absent, 0, flat)
        if "knee" in stats:
            flat = _bend(flat, stats["knee"], jnp)
        z = Scaling(**stats["scaling"]).forward(flat)[0] * stats["used"]
        z = jnp.where(absent, jnp.nan, jnp.clip(z, -stats["limit"], stats["limit"]))
        if not self.rows:
            return z.reshape(-1, *self.shape)
        mask, times = x.mask.reshape(z.shape[:2]), x.times.reshape(z.shape[:2])
        times = (times - stats["time_shift"]) / stats["time_span"]
        return Rows(jnp.where(mask[..., None], z, 0), mask, jnp.where(mask, times, 0))

    def fit_statistics(self, x: Any) -> dict[str, Any]:
        """Compute the statistics that `accept` and `scale` need, from the training rows."""
        columns = self.columns(x).astype(np.float64)
        columns[:, np.isnan(columns).all(0)] = 0
        least, most = np.nanmin(columns, 0), np.nanmax(columns, 0)
        # A column that reaches towards zero from above keeps that origin, and so the precision of its small values.
        origin = np.where((least >= 0) & (most > 2 * least), 0, np.nanmedian(columns, 0)).astype(np.float32)
        knee = _fit_knees(columns)
        scaling = fit_scaling(_bend(columns - origin, knee, np))
        ends = _bend(np.stack([least, most]) - origin, knee, np)
        used = ends[0] < ends[1]
        if (tiny := np.flatnonzero(scaling.scale < np.finfo(np.float32).tiny)).size:
            problem = "varies by less than 1e-38, which float32 cannot hold"
            raise UserError(f"the column {self.name(int(tiny[0]))} {problem}; rescale it or take logarithms")
        if not used.all():
            names = ", ".join(self.name(j) for j in np.flatnonzero(~used)[:10])
            log.warning("constant in training, so the model ignores it: %s", names)
        # The range without a warning is the training range, widened by the margin in scaled units.
        z = (ends - scaling.shift) / scaling.scale
        z = np.where(scaling.heavy, np.arcsinh(z), z)
        z += MARGIN * (z[1] - z[0]) * np.array([[-1], [1]])
        ends = scaling.shift + scaling.scale * np.where(scaling.heavy, np.sinh(z.clip(-60, 60)), z)
        ends = np.where(knee > 0, knee * np.sinh(ends.clip(-80, 80)), ends).clip(-1e38, 1e38)
        slack = 1e-6 * np.abs(origin) * ~used  # A constant may come back rounded to float32.
        stats = {"origin": origin, "used": used, "low": ends[0] - slack, "high": ends[1] + slack, "limit": LIMIT}
        stats |= {"knee": knee} if knee.any() else {}
        if self.rows:
            times = np.arange(self.shape[0]) if x.times is None else np.asarray(x.times, np.float64)[x.mask]
            start = np.float32(times.min())
            stats |= {"time_origin": start, "time_shift": times.min() - start, "time_span": np.ptp(times) or 1}
        return {key: np.asarray(value, np.float32) for key, value in stats.items()} | {"scaling": scaling._asdict()}


def _fit_knees(columns: NDArray[Any]) -> NDArray[np.float32]:
    """Find the positive, skewed columns that span decades. Return a low quantile for each, and 0 for the others.

    Counts are left alone, since their small values are mostly noise.
    """
    least, low, median, high = np.nanquantile(columns, [0, 0.02, 0.5, 0.98], axis=0)
    fractional = (columns % 1 > 0).any(0)
    chosen = fractional & (least > 1e-30) & (high > 30 * low) & (np.nanmean(columns, 0) > 1.25 * median)
    return np.where(chosen, low, 0).astype(np.float32)


def _bend(values: Any, knee: Any, xp: Any) -> Any:
    """Make each column that has a knee logarithmic above it. Below it stays linear, so that any value is finite."""
    return xp.where(knee > 0, xp.arcsinh(xp.clip(values / xp.where(knee > 0, knee, 1), -1e30, 1e30)), values)


def given_statistics(mean: NDArray[Any], std: NDArray[Any]) -> dict[str, Any]:
    """Return the statistics of plain standardisation, for a model whose training range is not known."""
    zeros = np.zeros_like(mean, np.float32)
    scaling = Scaling(zeros, np.where(std == 0, 1, std).astype(np.float32), zeros)
    stats = {"origin": mean, "used": zeros + 1, "low": zeros - np.inf, "high": zeros + np.inf, "limit": np.inf}
    return {key: np.asarray(value, np.float32) for key, value in stats.items()} | {"scaling": scaling._asdict()}
