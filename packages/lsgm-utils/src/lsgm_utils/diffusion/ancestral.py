"""Ancestral sampling (Ho et al., 2020) on the variances of an SDE."""

from typing import Literal

import torch
from torch import Tensor

from lsgm_utils.diffusion.objectives import EpsFn
from lsgm_utils.diffusion.ode import Sampled
from lsgm_utils.diffusion.sde import SDE
from trainkeel.errors import UserError


def check_ancestral(sde_type: str) -> None:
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
    """Denoise the state `z1`, [B, ...], in `steps` steps with ᾱ_i = 1 − σ²(i / steps). Nothing is clipped.

    Args:
        variance: Of the noise of each step but the last, which has none: β_i, or that of q(z_{i−1} | z_i, z_0).
        temperature: Scales that noise.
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
    z, place = z1, z1.device if generator is None else generator.device
    for t, eps_coeff, growth, noise_std in table.flip(0).tolist():
        noise = torch.randn(z.shape, dtype=z.dtype, device=place, generator=generator).to(z.device)
        z = growth * (z - eps_coeff * eps_fn(z, z.new_full((len(z),), t))) + noise_std * noise
    return Sampled(z, steps)
