"""Helpers that clean, average and measure gradients."""

import math
from collections.abc import Iterable, Mapping

import torch
from accelerate import Accelerator
from torch import Tensor, nn

import trainkeel.torch as core
from tokenizer_train.original.helpers.modules import _unwrap, parts_of
from tokenizer_train.original.helpers.processes import in_group
from trainkeel.torch.distributed import used_on_any_rank

LARGEST_GRADIENT = 1e5


def zero_nan_gradients(model: nn.Module | None, accelerator: Accelerator | None = None) -> None:
    """Replace NaN gradients by 0, and infinite ones by ±1e5 or, in float16, by its largest value.

    Args:
        model: The model, which may be wrapped. With None, nothing happens.
        accelerator: Not used, because the model is unwrapped without it.
    """
    gradients = [p.grad for part in parts_of(model) for p in part.parameters() if p.grad is not None]
    for grad in gradients:
        largest = min(LARGEST_GRADIENT, torch.finfo(grad.dtype).max)
        grad.nan_to_num_(0.0, largest, -largest)


def sync_gradients(model: nn.Module | None, sub_modules: Iterable[str] | None = None) -> None:
    """Average gradients over the ranks. A gradient that only some ranks have counts as zero on the others.

    Args:
        model: The model, which may be wrapped. With None, nothing happens.
        sub_modules: The names of the children to act on. The default is the whole model.
    """
    if not in_group():
        return
    parameters = [p for part in parts_of(model, sub_modules) for p in part.parameters()]
    # A gradient that no rank has stays None. Given zeros, the optimizer would decay and move an unused parameter.
    core.average_gradients(map(_trainable_alias, used_on_any_rank(parameters)))


def _trainable_alias(parameter: Tensor) -> Tensor:
    """Return a trainable tensor with the same gradient, because the core skips parameters that are now frozen."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    alias = parameter.detach().requires_grad_()
    alias.grad = parameter.grad
    return alias


def calc_grad_norm(
    named_models: Mapping[str, nn.Module | None],
    global_step: int,
    grad_norm_freq: int,
    accelerator: Accelerator | None = None,
) -> dict[str, float]:
    """Measure each parameter's gradient norm, at every n-th step.

    Args:
        named_models: The models, by the name of their group. A None is skipped.
        global_step: The step, counted from 0.
        grad_norm_freq: The number of steps between measurements. 0 means never.
        accelerator: Not used, because the model is unwrapped without it.

    Returns:
        The norms as `Gradient_Norm/<group>/<parameter>`, and each group's nonzero total as `.../_total`. At other
        steps the result is empty.
    """
    if grad_norm_freq <= 0 or (global_step + 1) % grad_norm_freq:
        return {}
    values: dict[str, float] = {}
    for group, model in named_models.items():
        if model is not None:
            norms = {name: float(norm) for name, norm in core.gradient_norms(_unwrap(model)).items()}
            if total := math.hypot(*norms.values()):
                norms["_total"] = total
            values |= {f"Gradient_Norm/{group}/{name}": norm for name, norm in norms.items()}
    return values
