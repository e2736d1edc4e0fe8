"""Helpers that act on a whole model, through any wrappers around it."""

from collections.abc import Iterable

from accelerate import Accelerator
from torch import nn

import trainkeel.torch as core


def _unwrap(model: nn.Module) -> nn.Module:
    """Take off `torch.compile` and data-parallel wrappers, which may be nested in any order.

    Args:
        model: A model, wrapped or not.

    Returns:
        The model inside.
    """
    if hasattr(model, "_orig_mod"):
        return _unwrap(model._orig_mod)  # type: ignore[arg-type]
    # A model may call one of its own parts `module`. Unlike a wrapper, it then has other children or parameters too.
    has_more = isinstance(model, nn.Module) and (len(model._modules) > 1 or bool(model._parameters))
    inner = getattr(model, "module", None)
    return model if inner is None or has_more else _unwrap(inner)


def parts_of(model: nn.Module | None, names: Iterable[str] | None = None) -> list[nn.Module]:
    """Return the named children of the unwrapped model or, without names, that model itself. None has no parts."""
    if model is None:
        return []
    return [_unwrap(model)] if names is None else [getattr(_unwrap(model), name) for name in names]


def toggle_require_grad(
    model: nn.Module | None,
    grads: bool = True,
    accelerator: Accelerator | None = None,
    sub_modules: Iterable[str] | None = None,
) -> None:
    """Freeze or unfreeze a model's parameters.

    Args:
        model: The model, which may be wrapped. With None, nothing happens.
        grads: Whether the parameters get gradients.
        accelerator: Not used, because the model is unwrapped without it.
        sub_modules: The names of the children to act on. The default is the whole model.
    """
    for part in parts_of(model, sub_modules):
        part.requires_grad_(grads)


def toggle_train_eval(
    model: nn.Module | None,
    train: bool = True,
    accelerator: Accelerator | None = None,
    sub_modules: Iterable[str] | None = None,
) -> None:
    """Put a model in training or evaluation mode.

    Args:
        model: The model, which may be wrapped. With None, nothing happens.
        train: True for training mode, and False for evaluation mode.
        accelerator: Not used, because the model is unwrapped without it.
        sub_modules: The names of the children to act on. The default is the whole model.
    """
    for part in parts_of(model, sub_modules):
        part.train(train)


def ema_update(model: nn.Module | None, ema_model: nn.Module | None, ema_rate: float) -> None:
    """Move EMA weights towards a model's, as e ← rate·e + (1 − rate)·p. Buffers are copied.

    Args:
        model: The model, which may be wrapped. With None, nothing happens.
        ema_model: The model that holds the average, which may also be wrapped or None.
        ema_rate: The weight of the old average.

    Raises:
        ValueError: If the two models' names or shapes differ.
    """
    if model is not None and ema_model is not None:
        core.ema_update(_unwrap(model), _unwrap(ema_model), ema_rate)
