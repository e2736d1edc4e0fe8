"""UniPC (Zhao et al., 2023), a multistep solver of the probability-flow ODE that needs one evaluation per step.

It works in λ = ln(m/σ), half the log signal-to-noise ratio. The linear part of the ODE is solved exactly, and the
predicted z_0 is integrated as a polynomial in λ through the latest evaluations. Each new evaluation first corrects the
step that led to it. This is the paper's variant with data prediction and B(h) = eʰ − 1.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lsgm_utils.diffusion.objectives import EpsFn
from lsgm_utils.diffusion.ode import Sampled
from lsgm_utils.diffusion.sde import SDE
from trainkeel.errors import UserError
from trainkeel.torch import exact_float32

ORDER = 3  # The number of evaluations that a predictor step uses. The corrector has one more.
DEFAULT_STEPS = 10
BISECTIONS = 60


class Level(NamedTuple):
    """A time t at which z_t = m·z_0 + σ·ε."""

    t: float
    m: float
    sigma: float

    @property
    def lam(self) -> float:
        return math.log(self.m / self.sigma)


class Evaluation(NamedTuple):
    """The network's prediction of z_0, [B, ...], at one noise level."""

    level: Level
    z0: Tensor


def noise_levels(sde: SDE, steps: int, ode_eps: float) -> list[Level]:
    """Return the `steps` + 1 levels from t = 1 down to `ode_eps`.

    Latents of unit variance take their shape where σ/m is near 1, and the ODE is almost linear elsewhere. So the levels
    between the two ends are evenly spaced in λ, from σ/m = steps/2 to σ/m = 1/steps.
    """

    def lam(t: Tensor) -> Tensor:
        return sde.mean_coeff(t).log() - sde.var(t).log() / 2

    ends = torch.tensor([1.0, ode_eps], dtype=torch.float64, device="cpu")
    start, end = lam(ends).tolist()
    even_step = (end - start) / steps
    first, last = max(-math.log(steps / 2), start + even_step), min(math.log(steps), end - even_step)
    if first >= last:  # There are too few steps, or the SDE does not pass through that range.
        first, last = start + even_step, end - even_step
    wanted = torch.linspace(first, last, steps - 1, dtype=torch.float64, device="cpu")
    early, late = torch.full_like(wanted, ode_eps), torch.ones_like(wanted)
    for _ in range(BISECTIONS):  # λ falls as t rises.
        middle = (early + late) / 2
        too_early = lam(middle) > wanted
        early, late = middle.where(too_early, early), late.where(too_early, middle)
    t = torch.cat([ends[:1], late, ends[1:]])
    return [Level(*row) for row in torch.stack([t, sde.mean_coeff(t), sde.var(t).sqrt()], 1).tolist()]


@torch.no_grad()
def unipc_sample(eps_fn: EpsFn, sde: SDE, z1: Tensor, *, steps: int = DEFAULT_STEPS, ode_eps: float = 1e-5) -> Sampled:
    """Solve the ODE from the state `z1` [B, ...] at t = 1 down to `ode_eps`, in `steps` network evaluations."""
    if not 0 <= ode_eps < 1 or ode_eps == sde.sigma2_0 == 0:
        raise UserError(f"ode_eps must be below 1, and above 0 unless sigma2_0 is; got {ode_eps}")
    levels = noise_levels(sde, steps, ode_eps)
    z = previous = z1
    used: list[Evaluation] = []  # The evaluations behind the latest step, newest first.
    with exact_float32(z1.device):
        for step, level in enumerate(levels[:-1]):
            eps = eps_fn(z, z.new_full((len(z),), level.t))
            newest = Evaluation(level, (z - level.sigma * eps) / level.m)
            if used:
                z = _advance(previous, level, [*used, newest])
            # The order falls towards the end, since the last step is far too long for extrapolation.
            used = [newest, *used][: min(ORDER, steps - step)]
            previous, z = z, _advance(z, levels[step + 1], used)
    return Sampled(z, steps)


def _advance(z: Tensor, target: Level, evaluations: Sequence[Evaluation]) -> Tensor:
    """Move z from the level of the first evaluation to `target`. The other evaluations raise the step's order."""
    (level, z0), *others = evaluations
    h = target.lam - level.lam
    gain = -target.m * math.expm1(-h)
    z = target.sigma / level.sigma * z + gain * z0  # This is a DDIM step.
    offsets = [(other.level.lam - level.lam) / h for other in others]
    for other, offset, weight in zip(others, offsets, _weights(offsets, h), strict=True):
        z = z + gain * weight / offset * (other.z0 - z0)
    return z


def _weights(offsets: Sequence[float], h: float) -> list[float]:
    """Return the weights of the divided differences at `offsets`, which are in units of the step h."""
    if len(offsets) < 2:  # For a single difference the paper takes ½, whatever h is.
        return [0.5] * len(offsets)
    moments, remainder = [], math.expm1(-h) / -h - 1
    for power in range(1, len(offsets) + 1):
        moments.append(remainder * math.factorial(power) / math.expm1(-h))
        remainder = remainder / -h - 1 / math.factorial(power + 1)
    weights: list[float] = np.linalg.solve(np.vander(offsets, increasing=True).T, moments).tolist()
    return weights
