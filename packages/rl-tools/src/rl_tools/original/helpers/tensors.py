"""Conversions and statistics of tensors."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


def to_np(x: Tensor) -> NDArray[Any]:
    """Convert a tensor to a NumPy array.

    Args:
        x: A tensor on any device, with or without a gradient.

    Returns:
        Its values. NumPy has no bfloat16, so that becomes float32.
    """
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


def rpad(x: Tensor, pad: int) -> Tensor:
    """Append axes of length 1, for example to broadcast a mask [B] against [B, S, K].

    Args:
        x: Any tensor.
        pad: The number of axes to append.

    Returns:
        The tensor with the shape [*x.shape, 1, ..., 1].
    """
    return x.reshape(*x.shape, *[1] * pad) if pad > 0 else x


@overload
def convert(value: Mapping[str, Any], precision: int = 32) -> dict[str, Any]: ...
@overload
def convert(value: ArrayLike, precision: int = 32) -> NDArray[Any]: ...
def convert(value: Any, precision: int = 32) -> Any:
    """Convert values to arrays of one precision. uint8 and bool keep their type.

    Args:
        value: An array, a tensor, a number or a list, or nested mappings of them.
        precision: The bits of floats and integers: 16, 32 or 64.

    Returns:
        A new array, or nested dicts of them.

    Raises:
        ValueError: If the precision is not one of the three.
        OverflowError: If an integer does not fit.
        NotImplementedError: If the values are not real numbers.
    """
    if precision not in (16, 32, 64):
        raise ValueError(f"precision must be 16, 32 or 64, got {precision!r}")
    if isinstance(value, Mapping):
        return {key: convert(item, precision) for key, item in value.items()}
    array = to_np(value) if isinstance(value, Tensor) else np.asanyarray(value)  # A masked array keeps its mask.
    if array.dtype in (np.uint8, np.bool_):
        return array.copy()
    if array.dtype.kind == "f":
        return array.astype(f"float{precision}")
    if array.dtype.kind not in "iu":
        raise NotImplementedError(f"cannot convert values of type {array.dtype}")
    for extreme in (int(array.min()), int(array.max())) if array.size else ():
        if not -(2 ** (precision - 1)) <= extreme < 2 ** (precision - 1):
            raise OverflowError(f"{extreme} does not fit into int{precision}")
    return array.astype(f"int{precision}")


def tensorstats(tensor: Tensor, prefix: str) -> dict[str, Tensor]:
    """Summarise a tensor for a log.

    Args:
        tensor: Any tensor.
        prefix: The start of the keys.

    Returns:
        `<prefix>_mean`, `_std`, `_min` and `_max`. The standard deviation divides by n − 1, and is 0 for one element.
        All four are NaN for an empty tensor.
    """
    x = tensor if tensor.is_floating_point() else tensor.float()
    if x.numel():
        stats = [x.mean(), x.std(correction=int(x.numel() > 1)), x.min(), x.max()]
    else:
        stats = list(x.new_full((4,), math.nan))
    return {f"{prefix}_{name}": stat for name, stat in zip(("mean", "std", "min", "max"), stats, strict=True)}


def compute_global_norm(tensors: Iterable[Tensor | None]) -> Tensor:
    """Compute the L2 norm of all elements of several tensors.

    Args:
        tensors: Tensors of any shapes and dtypes. None is skipped.

    Returns:
        A scalar of at least float32 on the first tensor's device, or 0 if there are no tensors.
    """
    present = [tensor for tensor in tensors if tensor is not None]
    if not present:
        return torch.zeros(())
    # Narrow types are cast one at a time, so that there is never a copy of them all.
    norms = [(x if x.dtype == torch.float64 else x.float()).norm().to(present[0].device) for x in present]
    return torch.stack(norms).norm()  # type: ignore[no-any-return]


def compute_rms(tensors: Iterable[Tensor | None]) -> Tensor:
    """Compute the root mean square of all elements of several tensors.

    Args:
        tensors: Tensors of any shapes and dtypes. None is skipped.

    Returns:
        A scalar of at least float32 on the first tensor's device, or 0 if there are no tensors.
    """
    present = [tensor for tensor in tensors if tensor is not None]
    return compute_global_norm(present) / math.sqrt(max(1, sum(tensor.numel() for tensor in present)))
