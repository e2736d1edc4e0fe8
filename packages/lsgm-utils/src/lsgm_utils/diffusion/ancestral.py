"""Ancestral sampling (Ho et al., 2020), with the noise schedule of an SDE."""

from typing import Literal

import torch
from torch import Tensor

from lsgm_utils.diffusion.objectives import EpsFn
from lsgm_utils.diffusion.ode import Sampled
from lsgm_utils.diffusion.sde import SDE
from lsgm_utils.probability.tensors import normal_noise
from trainkeel.errors import UserError


def check_ancestral(sde_type: str) -> None:
    """Refuse an SDE that does not preserve variance, since ancestral steps assume that it does."""
    if sde_type not in ("vpsde", "geometric_sde"):
        raise UserError(f"sampling.solver=ancestral needs vpsde or geometric_sde, not {sde_type}; use an ODE solver")


@torch.no_grad()
def ancestral_sample(
    eps_fn: EpsFn,
    sde: SDE,
    z1: Tensor,
    *,
    steps: int = 1000,
    variance: Literal["beta", "posterior"] = "beta",
    temperature: float = 1.0,
    generator: torch.Generator | None = None,
) -> Sampled:
    """Denoise latents in discrete steps, with ᾱ_i = 1 − σ²(i / steps). The latents are never clipped.

    Args:
        eps_fn: A function from z_t [B, ...] and t [B] to the predicted noise.
        sde: A `vpsde` or a `geometric_sde`.
        z1: The state at t = 1, [B, ...].
        steps: The number of steps.
        variance: The variance of a step's noise: "beta" for β_i, or "posterior" for that of q(z_{i−1} | z_i, z_0). The
            last step adds no noise.
        temperature: A factor on the standard deviation of that noise.
        generator: The source of the noise.

    Returns:
        The latents `z`, and the number of network evaluations `nfe`.

    Raises:
        UserError: If the SDE is of another kind, or if `steps` or `variance` is invalid.
    """
    check_ancestral(sde.sde_type)
    if steps < 1 or variance not in ("beta", "posterior"):
        raise UserError(f"expected steps ≥ 1 and the variance beta or posterior, got {steps} and {variance!r}")
    times = torch.linspace(0, 1, steps + 1, dtype=torch.float64, device="cpu")
    var, alpha_bar = sde.var(times), sde.var_to_go(times)
    beta = 1 - alpha_bar[1:] / alpha_bar[:-1]
    std = temperature * (beta if variance == "beta" else beta * var[:-1] / var[1:]).sqrt()
    std[0] = 0
    table = torch.stack([times[1:], beta / var[1:].sqrt(), (1 - beta).rsqrt(), std], 1)
    z = z1
    for t, eps_coeff, growth, noise_std in table.flip(0).tolist():
        noise = normal_noise(z.shape, z, generator)
        z = growth * (z - eps_coeff * eps_fn(z, z.new_full((len(z),), t))) + noise_std * noise
    return Sampled(z, steps)
