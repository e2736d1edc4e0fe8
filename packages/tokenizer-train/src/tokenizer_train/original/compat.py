"""The original's names and signatures for things that the core does."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

import trainkeel.torch as core
from tokenizer_train.original.helpers.modules import parts_of, unwrap
from tokenizer_train.original.helpers.processes import in_group
from trainkeel.torch.distributed import used_on_any_rank

if TYPE_CHECKING:
    from accelerate import Accelerator

_unwrap = unwrap


def ema_update(model: nn.Module | None, ema_model: nn.Module | None, ema_rate: float) -> None:
    """e ← rate·e + (1 − rate)·p, with buffers copied. Either model may be wrapped; with None nothing happens."""
    if model is not None and ema_model is not None:
        core.ema_update(unwrap(model), unwrap(ema_model), ema_rate)


def sync_gradients(model: nn.Module | None, sub_modules: Iterable[str] | None = None) -> None:
    """Average the gradients over ranks. One that only some ranks have is zero on the others."""
    if not in_group():
        return
    parameters = [p for part in parts_of(model, sub_modules) for p in part.parameters()]
    # What no rank has stays None: given zeros, the optimizer would decay and move a part that was not used.
    core.average_gradients(map(_trainable_alias, used_on_any_rank(parameters)))


def _trainable_alias(parameter: Tensor) -> Tensor:
    """Shares the parameter's gradient. The core would pass over one that was frozen after the backward pass."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    alias = parameter.detach().requires_grad_()
    alias.grad = parameter.grad
    return alias


def calc_grad_norm(
    named_models: Mapping[str, nn.Module | None],
    global_step: int,
    grad_norm_freq: int,
    accelerator: "Accelerator | None" = None,
) -> dict[str, float]:
    """At every `grad_norm_freq`-th step, `Gradient_Norm/<group>/<parameter>` and, unless it is 0, `.../_total`."""
    found: dict[str, float] = {}
    if grad_norm_freq > 0 and (global_step + 1) % grad_norm_freq == 0:
        for group, model in named_models.items():
            if model is not None and (tensors := core.gradient_norms(unwrap(model))):
                norms = {name: float(norm) for name, norm in tensors.items()}
                if total := math.hypot(*norms.values()):
                    norms["_total"] = total
                found |= {f"Gradient_Norm/{group}/{name}": norm for name, norm in norms.items()}
    return found
