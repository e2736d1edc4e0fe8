"""Switches on a model, through whatever wraps it.

`accelerator` is accepted and not needed: `unwrap` finds the same model.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import nn

if TYPE_CHECKING:
    from accelerate import Accelerator

LARGEST_GRADIENT = 1e5


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and data-parallel wrappers, nested in any order."""
    if hasattr(model, "_orig_mod"):
        return unwrap(model._orig_mod)  # type: ignore[arg-type]
    # A model may call one of its own parts `module`; a wrapper holds nothing else that learns.
    has_more = isinstance(model, nn.Module) and (len(model._modules) > 1 or bool(model._parameters))
    inner = getattr(model, "module", None)
    return model if inner is None or has_more else unwrap(inner)


def parts_of(model: nn.Module | None, names: Iterable[str] | None = None) -> list[nn.Module]:
    """The named children of the unwrapped model, or without names that model itself. None has no parts."""
    if model is None:
        return []
    return [unwrap(model)] if names is None else [getattr(unwrap(model), name) for name in names]


def toggle_require_grad(
    model: nn.Module | None,
    grads: bool = True,
    accelerator: "Accelerator | None" = None,
    sub_modules: Iterable[str] | None = None,
) -> None:
    """Thaw or freeze the model, or only its children named in `sub_modules`."""
    for part in parts_of(model, sub_modules):
        part.requires_grad_(grads)


def toggle_train_eval(
    model: nn.Module | None,
    train: bool = True,
    accelerator: "Accelerator | None" = None,
    sub_modules: Iterable[str] | None = None,
) -> None:
    """Put the model, or only its children named in `sub_modules`, in training or evaluation mode."""
    for part in parts_of(model, sub_modules):
        part.train(train)


def zero_nan_gradients(model: nn.Module | None, accelerator: "Accelerator | None" = None) -> None:
    """In the gradients, replace NaN by 0 and ±inf by ±1e5, or by the largest value of a dtype that ends below it."""
    for grad in (p.grad for part in parts_of(model) for p in part.parameters() if p.grad is not None):
        largest = min(LARGEST_GRADIENT, torch.finfo(grad.dtype).max)
        grad.nan_to_num_(0.0, largest, -largest)
