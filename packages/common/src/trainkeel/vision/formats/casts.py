"""Convert a caller's values to NumPy arrays, without the silent losses that `np.asarray` allows."""

from typing import Any

import numpy as np

from trainkeel.errors import UserError


def plain_array(value: Any, name: str) -> np.ndarray:
    """Return an array, a tensor on any device or a list as an array. Masked entries are refused under this `name`."""
    if hasattr(value, "detach"):  # A torch tensor.
        value = value.detach().cpu()
        # NumPy lacks these types, and float32 holds all their values.
        widened = any(kind in str(value.dtype) for kind in ("bfloat16", "float8"))
        return np.asarray((value.float() if widened else value).numpy())
    parts = value if isinstance(value, list | tuple) else [value]
    if any(np.ma.is_masked(part) for part in parts):
        raise UserError(f"{name}: some values are masked; fill them with .filled(VALUE), or leave those examples out")
    return np.asarray(value)


def real_array(value: Any, name: str, dtype: type[np.floating[Any]] = np.float64) -> np.ndarray:
    """Return `plain_array` as floats. Complex numbers and text are refused, where a cast would drop or parse them."""
    array = plain_array(value, name)
    if array.dtype.kind not in "buif":
        raise UserError(f"{name}: expected real numbers, got {array.dtype}")
    return array.astype(dtype, copy=False)
