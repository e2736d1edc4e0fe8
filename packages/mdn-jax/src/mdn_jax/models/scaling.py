"""The robust column scaling that models save."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

HEAVY = 3.0  # A column is heavy-tailed if its deviation is this many times what its quartiles suggest.


def moments(x: Any, xp: Any) -> tuple[Any, Any]:
    """Return the mean and the population deviation over axis 0, which is kept. `xp` is NumPy or its JAX twin.

    A constant column gets exactly its value and 0.
    """
    first = x[:1]
    size = xp.abs(x - first).max(0, keepdims=True)
    unit = (x - first) / xp.where(size == 0, 1, size)  # Squares of the data could overflow or vanish.
    variance = unit.var(0, keepdims=True)
    return first + size * unit.mean(0, keepdims=True), size * xp.sqrt(xp.where(size == 0, 1, variance))


class Scaling(NamedTuple):
    """Maps each column to z = (v − shift) / scale, then to asinh(z) if its tails are heavy. Fields are [columns]."""

    shift: Any
    scale: Any
    heavy: Any  # It is 1 for heavy tails, and otherwise 0.

    def forward(self, values: Array) -> tuple[Array, Array]:
        """Return z and log dz/dv."""
        z = (values - self.shift) / self.scale
        squeezed = jnp.where(self.heavy > 0, z, 0)
        return jnp.where(self.heavy > 0, jnp.arcsinh(squeezed), z), -jnp.log(self.scale * jnp.hypot(1, squeezed))

    def inverse(self, z: Array) -> Array:
        stretched = jnp.sinh(jnp.where(self.heavy > 0, z, 0))
        return jnp.asarray(self.shift + self.scale * jnp.where(self.heavy > 0, stretched, z))


def fit_scaling(values: NDArray[Any]) -> Scaling:
    """Scale values [rows, columns] by mean and deviation, or by median and quartiles where the tails are heavy."""
    values = values.astype(np.float64)
    if np.isnan(values).any():  # Each column then has rows of its own.
        each = [fit_scaling(column[~np.isnan(column), None]) for column in values.T]
        return Scaling(*map(np.concatenate, zip(*each, strict=True)))
    mean, std = (statistic[0] for statistic in moments(values, np))
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75], axis=0)
    spread = (high - low) / 1.349  # For a normal column this equals the deviation.
    for j in np.flatnonzero((spread == 0) & (std > 0)):  # Such a column is mostly one value, as sparse counts are.
        distances = np.abs(values[:, j] - median[j])
        spread[j] = np.median(distances[distances > 0])
    heavy = std > HEAVY * spread
    fields = np.where(heavy, median, mean), np.where(heavy, spread, np.where(std > 0, std, 1)), heavy
    return Scaling(*(field.astype(np.float32) for field in fields))
