"""Conversions and statistics of tensors."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

WIDE = (torch.float32, torch.float64)


def to_np(x: Tensor) -> NDArray[Any]:
    """A detached array on the CPU. NumPy has no bfloat16, so that becomes float32."""
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


def rpad(x: Tensor, pad: int) -> Tensor:
    """Append `pad` axes of length 1, say to broadcast a mask [B] against [B, S, K]."""
    return x.reshape(*x.shape, *[1] * pad) if pad > 0 else x


@overload
def convert(value: Mapping[str, Any], precision: int = 32) -> dict[str, Any]: ...
@overload
def convert(value: ArrayLike, precision: int = 32) -> NDArray[Any]: ...
def convert(value: Any, precision: int = 32) -> Any:
    """An array, or nested dicts of arrays, with floats and integers at `precision` bits. uint8 and bool are kept."""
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
    """`<prefix>_mean`, `_std` (with n − 1; 0 for one element), `_min` and `_max`. All are NaN for no elements."""
    x = tensor if tensor.is_floating_point() else tensor.float()
    if x.numel():
        stats = [x.mean(), x.std(correction=int(x.numel() > 1)), x.min(), x.max()]
    else:
        stats = list(x.new_full((4,), math.nan))
    return {f"{prefix}_{name}": stat for name, stat in zip(("mean", "std", "min", "max"), stats, strict=True)}


def compute_global_norm(tensors: Iterable[Tensor | None]) -> Tensor:
    """The L2 norm of all elements, in at least float32, on the tensors' device. None is skipped; nothing gives 0."""
    present = [tensor for tensor in tensors if tensor is not None]
    if not present:
        return torch.zeros(())
    wide = [tensor for tensor in present if tensor.dtype in WIDE]
    norms = list(torch._foreach_norm(wide)) if wide else []
    # Widened one at a time, so that there is never a copy of them all.
    norms += [tensor.float().norm() for tensor in present if tensor.dtype not in WIDE]
    total: Tensor = torch.stack([norm.to(present[0].device) for norm in norms]).norm()
    return total


def compute_rms(tensors: Iterable[Tensor | None]) -> Tensor:
    """The root mean square of all elements; otherwise as `compute_global_norm`."""
    present = [tensor for tensor in tensors if tensor is not None]
    return compute_global_norm(present) / math.sqrt(max(1, sum(tensor.numel() for tensor in present)))
