"""The original project's small helpers, so that its scripts run with one changed import."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from mdn_jax.data.floats import as_array, as_floats
from mdn_jax.models.scaling import moments
from mdn_jax.runtime.compiling import is_traced

WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def str2bool(flag: str | bool) -> bool:
    """Read a flag's value, as an argparse `type`.

    Args:
        flag: A bool, or one of true, false, yes, no, 1 and 0 in any case.

    Returns:
        The value.

    Raises:
        ValueError: For any other text.
    """
    if (word := str(flag).strip().lower()) not in WORDS:
        raise ValueError(f"{flag!r} is not one of {', '.join(WORDS)}")
    return WORDS[word]


class standardize(nn.Module):
    """A layer that standardises its input by fixed statistics.

    Args:
        mean: The mean of each column, [p] or [1, p].
        std: The standard deviation of each column, [p] or [1, p]. A zero counts as 1.
    """

    mean: Any
    std: Any

    def __call__(self, x: Any) -> jax.Array:
        """Standardise x.

        Args:
            x: The input, [..., p].

        Returns:
            (x − mean) / std.

        Raises:
            ValueError: If a statistic has another width than x.
        """
        x, mean, std = jnp.asarray(x), jnp.asarray(self.mean), jnp.asarray(self.std)
        _check_width("mean", mean, x)
        _check_width("std", std, x)
        return jnp.asarray((x - mean) / jnp.where(std == 0, 1, std))


def standardize_cols(X: Any, mean: Any = None, std: Any = None) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Standardise each column. Outside `jit` the arithmetic is float64, and a masked entry counts as NaN.

    Args:
        X: The data, [rows, p].
        mean: The means to subtract. By default they are taken over the rows.
        std: The deviations to divide by. By default they are taken over the rows. A zero counts as 1.

    Returns:
        (X − mean) / std, and the mean and std that were used.

    Raises:
        ValueError: If a statistic has another width than X, or there are no rows to take it from.

    Example:
        >>> standardize_cols([[1.0, 5.0], [3.0, 5.0]])[0].tolist()
        [[-1.0, 0.0], [1.0, 0.0]]
    """
    traced = is_traced(X, mean, std)
    xp: Any = jnp if traced else np
    x = jnp.asarray(X) if traced else as_array(X)
    dtype = jax.dtypes.canonicalize_dtype(x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else np.float32)
    x = x.astype(jnp.promote_types(dtype, np.float32)) if traced else as_floats(x, "X")
    if x.ndim == 0 or (len(x) == 0 and (mean is None or std is None)):
        raise ValueError(f"cannot take statistics of data without rows, of shape {x.shape}")
    with np.errstate(invalid="ignore"):
        own_mean, own_std = moments(x, xp) if mean is None or std is None else (None, None)
        mean = own_mean if mean is None else xp.asarray(mean, x.dtype)
        std = own_std if std is None else xp.asarray(std, x.dtype)
        for name, statistic in (("mean", mean), ("std", std)):
            if x.ndim > 1 or statistic.size != 1:
                _check_width(name, statistic, x)
        std = xp.where(std == 0, 1, std)
        return jnp.asarray((x - mean) / std, dtype), jnp.asarray(mean, dtype), jnp.asarray(std, dtype)


def _check_width(name: str, statistic: Any, x: Any) -> None:
    if statistic.ndim and statistic.shape[-1:] != x.shape[-1:]:
        raise ValueError(f"{name} has width {statistic.shape[-1]}, but the data has width {(x.shape or (0,))[-1]}")
