"""Exponential moving averages of weights."""

import copy
from typing import Generic, TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)


@torch.no_grad()
def ema_update(model: nn.Module, average: nn.Module, rate: float) -> None:
    """Move an average towards a model: average = rate * average + (1 - rate) * model. Buffers are copied.

    Args:
        model: The model that is being trained.
        average: A model with the same names and shapes. It is changed in place, and keeps its dtype.
        rate: The decay, which is the share of the old average that is kept.

    Raises:
        ValueError: If the two models differ in a name or a shape. Nothing is changed then.
    """
    weights, averaged = dict(model.named_parameters()), dict(average.named_parameters())
    buffers, averaged_buffers = dict(model.named_buffers()), dict(average.named_buffers())
    shapes = {(name, x.shape) for name, x in (weights | buffers).items()}
    averaged_shapes = {(name, x.shape) for name, x in (averaged | averaged_buffers).items()}
    if shapes != averaged_shapes:
        raise ValueError(f"the model and its average differ at {min(shapes ^ averaged_shapes)[0]}")
    if averaged:
        torch._foreach_lerp_(list(averaged.values()), [weights[name].to(x) for name, x in averaged.items()], 1 - rate)
    for name, buffer in averaged_buffers.items():
        buffer.copy_(buffers[name])


class EMA(Generic[M]):
    """An exponential moving average of a model's weights.

    Args:
        model: The model to follow.
        half_life: The number of updates after which old weights count half as much.

    Attributes:
        average: A frozen copy of the model that holds the averaged weights. It is the only state to checkpoint.

    Example:
        >>> model = nn.Linear(1, 1)
        >>> _ = nn.init.zeros_(model.weight)
        >>> ema = EMA(model, half_life=1)
        >>> _ = nn.init.ones_(model.weight)
        >>> ema.update(100)
        >>> ema.average.weight.item()
        0.5
    """

    def __init__(self, model: M, half_life: float) -> None:
        self.model, self.half_life = model, half_life
        self.average = copy.deepcopy(model).requires_grad_(False).eval()

    def update(self, count: int) -> None:
        """Move the average towards the model, after an optimizer step.

        The half-life is at most a tenth of the updates so far, so that the initial weights are soon forgotten.

        Args:
            count: The number of this update, from 1. The caller derives it from the step.
        """
        half_life = min(self.half_life, count / 10)
        ema_update(self.model, self.average, 0.5 ** (1 / half_life))
