"""The trace of a Jacobian from vector-Jacobian products (Hutchinson, 1989)."""

import torch
from torch import Tensor

from lsgm_utils.probability.tensors import sum_rows
from trainkeel.errors import UserError

MAX_EXACT_SIZE = 2**14  # The exact trace takes one backward pass for each latent element.


def trace_df_dx_hutchinson(f: Tensor, x: Tensor, noise: Tensor, no_autograd: bool = False) -> Tensor:
    """Estimate the trace of the Jacobian ∂f/∂x with one probe. No `.grad` is read or written.

    Args:
        f: A function's output, [B, ...].
        x: Its input, which must require gradients, in the same shape.
        noise: The probe, with zero mean and unit variance, in the same shape.
        no_autograd: Has no effect. It is accepted for code that was written for the original.

    Returns:
        noiseᵀ·(∂f/∂x)·noise for each example, [B]. Its expectation is the trace.
    """
    (product,) = torch.autograd.grad(f, x, noise, retain_graph=True, materialize_grads=True)
    return sum_rows(product * noise)


def exact_trace(f: Tensor, x: Tensor) -> Tensor:
    """Return the trace of ∂f/∂x for each example, [B], by probing with every unit vector."""
    indices = torch.arange(x.shape[1:].numel(), device=x.device).view(x.shape[1:])
    units = ((indices == index).to(x.dtype).expand_as(x) for index in range(indices.numel()))
    return torch.stack([trace_df_dx_hutchinson(f, x, unit) for unit in units]).sum(0)


def require_traceable(trace: str, size: int, key: str = "trace") -> None:
    """Refuse an unknown kind of trace, or an exact trace of latents with too many elements."""
    if trace not in ("hutchinson", "exact"):
        raise UserError(f"{key} must be hutchinson or exact, got {trace!r}")
    if trace == "exact" and size > MAX_EXACT_SIZE:
        raise UserError(f"{key}=exact is limited to {MAX_EXACT_SIZE:,} latent elements, not {size:,}; use probes")
