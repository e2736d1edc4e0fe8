"""Column scaling: the original's two helpers, and the robust scaling that models save."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from mdn_jax.data.floats import as_array, as_floats
from mdn_jax.runtime.compiling import is_traced

HEAVY = 3.0  # A column is heavy-tailed if its deviation is this many times what its quartiles suggest.


def _moments(x: Any, xp: Any) -> tuple[Any, Any]:
    """Mean and population deviation over axis 0, which is kept. A constant column gets its value and 0, exactly."""
    first = x[:1]
    size = xp.abs(x - first).max(0, keepdims=True)
    unit = (x - first) / xp.where(size == 0, 1, size)  # Squares of the data could overflow or vanish.
    variance = unit.var(0, keepdims=True)
    return first + size * unit.mean(0, keepdims=True), size * xp.sqrt(xp.where(size == 0, 1, variance))


def _check_width(name: str, statistic: Any, x: Any) -> None:
    if statistic.ndim and statistic.shape[-1:] != x.shape[-1:]:
        raise ValueError(f"{name} has width {statistic.shape[-1]}, but the data has width {(x.shape or (0,))[-1]}")


class standardize(nn.Module):
    """x → (x − mean) / std, for fields of shape (1, p) or (p,). A zero in `std` counts as 1."""

    mean: Any
    std: Any

    def __call__(self, x: Any) -> Array:
        x, mean, std = jnp.asarray(x), jnp.asarray(self.mean), jnp.asarray(self.std)
        _check_width("mean", mean, x)
        _check_width("std", std, x)
        return jnp.asarray((x - mean) / jnp.where(std == 0, 1, std))


def standardize_cols(X: Any, mean: Any = None, std: Any = None) -> tuple[Array, Array, Array]:
    """Return ((X − mean) / std, mean, std), taking missing statistics over axis 0.

    A constant column, or a given zero, gets std 1. Outside `jit` the arithmetic is float64, and a masked entry
    counts as NaN.
    """
    traced = is_traced(X, mean, std)
    xp: Any = jnp if traced else np
    x = jnp.asarray(X) if traced else as_array(X)
    dtype = jax.dtypes.canonicalize_dtype(x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else np.float32)
    x = x.astype(jnp.promote_types(dtype, np.float32)) if traced else as_floats(x, "X")
    if x.ndim == 0 or (len(x) == 0 and (mean is None or std is None)):
        raise ValueError(f"cannot take statistics of data without rows, of shape {x.shape}")
    with np.errstate(invalid="ignore"):
        own = _moments(x, xp) if mean is None or std is None else (None, None)
        mean, std = (found if given is None else xp.asarray(given, x.dtype) for given, found in zip((mean, std), own))  # noqa: B905
        for name, statistic in (("mean", mean), ("std", std)):
            if x.ndim > 1 or statistic.size != 1:
                _check_width(name, statistic, x)
        std = xp.where(std == 0, 1, std)
        return jnp.asarray((x - mean) / std, dtype), jnp.asarray(mean, dtype), jnp.asarray(std, dtype)


class Scaling(NamedTuple):
    """z = (v − shift) / scale per column, and then asinh(z) where tails are heavy. All fields are [columns]."""

    shift: Any
    scale: Any
    heavy: Any  # 0 or 1.

    def forward(self, values: Array) -> tuple[Array, Array]:
        """z and log dz/dv."""
        z = (values - self.shift) / self.scale
        squeezed = jnp.where(self.heavy > 0, z, 0)
        return jnp.where(self.heavy > 0, jnp.arcsinh(squeezed), z), -jnp.log(self.scale * jnp.hypot(1, squeezed))

    def inverse(self, z: Array) -> Array:
        stretched = jnp.sinh(jnp.where(self.heavy > 0, z, 0))
        return jnp.asarray(self.shift + self.scale * jnp.where(self.heavy > 0, stretched, z))


def identity_scaling(width: int) -> Scaling:
    return Scaling(np.zeros(width, np.float32), np.ones(width, np.float32), np.zeros(width, np.float32))


def fit_scaling(values: NDArray[Any]) -> Scaling:
    """Mean and deviation of each column of [rows, columns], or median and quartiles where tails are heavy."""
    values = values.astype(np.float64)
    mean, std = (statistic[0] for statistic in _moments(values, np))
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75], axis=0)
    spread = (high - low) / 1.349  # The deviation, if the column is normal.
    for j in np.flatnonzero((spread == 0) & (std > 0)):  # Mostly one value, as sparse counts are.
        distances = np.abs(values[:, j] - median[j])
        spread[j] = np.median(distances[distances > 0])
    heavy = std > HEAVY * spread
    fields = np.where(heavy, median, mean), np.where(heavy, spread, np.where(std > 0, std, 1)), heavy
    return Scaling(*(field.astype(np.float32) for field in fields))
