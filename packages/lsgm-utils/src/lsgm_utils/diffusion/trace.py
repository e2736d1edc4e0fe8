"""The trace of a Jacobian from vector-Jacobian products (Hutchinson, 1989)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lsgm_utils.probability.tensors import sum_rows

MAX_EXACT_SIZE = 2**14  # The exact trace takes one backward pass for each latent element.


def trace_df_dx_hutchinson(f: Tensor, x: Tensor, noise: Tensor, no_autograd: bool = False) -> Tensor:
    """noiseᵀ·(∂f/∂x)·noise for each example, [B]: on average the trace. No `.grad` is read or written.

    Args:
        no_autograd: Has no effect; both of the original's ways are this one.
    """
    (product,) = torch.autograd.grad(f, x, noise, retain_graph=True, materialize_grads=True)
    return sum_rows(product * noise)


def exact_trace(f: Tensor, x: Tensor) -> Tensor:
    """The trace of ∂f/∂x for each example, [B]."""
    return torch.stack([trace_df_dx_hutchinson(f, x, unit) for unit in _units(x)]).sum(0)


def _units(x: Tensor) -> Iterator[Tensor]:
    places = torch.arange(x.shape[1:].numel(), device=x.device)
    for place in places:
        yield (places == place).to(x.dtype).view(x.shape[1:]).expand_as(x)
