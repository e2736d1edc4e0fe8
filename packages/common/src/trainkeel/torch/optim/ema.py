"""Exponential moving averages of weights."""

import copy
from typing import Generic, TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)


@torch.no_grad()
def ema_update(model: nn.Module, average: nn.Module, rate: float) -> None:
    """e ← rate·e + (1 − rate)·p for every parameter, in the average's dtype. Buffers are copied."""
    new, old = dict(model.named_parameters()), dict(average.named_parameters())
    buffers, old_buffers = dict(model.named_buffers()), dict(average.named_buffers())
    shapes = [{(name, x.shape) for name, x in tensors.items()} for tensors in (new | buffers, old | old_buffers)]
    if differing := shapes[0] ^ shapes[1]:
        raise ValueError(f"the model and its average differ at {min(differing)[0]}")
    if old:
        torch._foreach_lerp_(list(old.values()), [new[name].to(e) for name, e in old.items()], 1 - rate)
    for name, buffer in old_buffers.items():
        buffer.copy_(buffers[name])


class EMA(Generic[M]):
    """A frozen copy of a model, `average`, that follows it with a half-life in updates. Checkpoint `average`."""

    def __init__(self, model: M, half_life: float) -> None:
        self.model, self.half_life = model, half_life
        self.average = copy.deepcopy(model).requires_grad_(False).eval()

    def update(self, count: int) -> None:
        """Follow the model's update number `count`, from 1, which the caller derives from the step.

        The half-life is at most a tenth of the updates so far, so the initial weights are soon forgotten.
        """
        ema_update(self.model, self.average, 0.5 ** (1 / min(self.half_life, count / 10)))
