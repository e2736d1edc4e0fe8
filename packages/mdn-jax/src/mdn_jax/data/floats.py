"""Converts a user's values to float64.

NumPy's own cast would drop a mask or an imaginary part, and would read the text 2021_03 as 202103.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainkeel.errors import UserError


def as_array(value: Any) -> NDArray[Any]:
    """Return `value` as an array, which is a masked array if `value` or an item of it has masked entries."""
    if not _hides_something(value):
        return np.asarray(value)
    return np.ma.stack([as_array(item) for item in value]) if isinstance(value, list | tuple) else value


def _hides_something(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_hides_something, value))
    return isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)


def masked_floats(value: Any, name: str) -> NDArray[np.float64]:
    """Return a float64 copy of `value` that keeps its mask. Anything but real numbers is refused under `name`."""
    try:
        found = as_array(value)
        if found.dtype.kind == "O" and hasattr(value, "iloc"):  # A nullable column of pandas has its own missing value.
            found = value.to_numpy(object, na_value=np.nan)
        if found.dtype.kind in "cmM":  # These are complex numbers, durations and dates.
            raise TypeError(f"it holds {found.dtype}")
        for item in np.ma.compressed(found) if found.dtype.kind in "OSU" else ():
            if isinstance(item, complex | np.datetime64) or (isinstance(item, str | bytes) and "_" in str(item)):
                raise TypeError(f"it holds {item!s}")
        return found.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        cause = "for different lengths, use stack_rows" if "inhomogeneous" in str(error) else f"{error!s:.80}"
        raise UserError(f"{name} must be a rectangular array of real numbers ({cause})") from error


def as_floats(value: Any, name: str) -> NDArray[np.float64]:
    """Return a plain float64 array, with NaN for each masked entry."""
    return np.asarray(np.ma.filled(masked_floats(value, name), np.nan))


def as_flags(value: Any, name: str) -> NDArray[np.bool_]:
    """Return `value` as booleans. Anything but 0 and 1, such as a weight or an index, is refused under `name`."""
    numbers = as_floats(value, name)
    if (odd := numbers[(numbers != 0) & (numbers != 1)]).size:
        raise UserError(f"{name} must hold only true and false, or 1 and 0; it holds {odd[0]:g}")
    return numbers.astype(bool)
