"""The SDEs dz = f(t)·z dt + g(t) dw on t in [0, 1], whose solution is z_t = m(t)·z_0 + σ(t)·ε.

Each also says which density of t suits each weighting of the loss (Vahdat et al., 2021, appendix B). A density is
given by the quantity that is uniform under it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple, get_args

import torch
from torch import Tensor

from lsgm_utils.diffusion.config import Mode, SDEType
from lsgm_utils.probability.tensors import LOG_2PI, normal_log_p

MODES: tuple[str, ...] = get_args(Mode)
Curve = Callable[[Tensor], Tensor]


class Times(NamedTuple):
    """Diffusion times, and the weights that make (ε̂ − ε)² an unbiased estimate of each objective; all [B]."""

    t: Tensor
    w_p: Tensor  # The prior's objective.
    w_q: Tensor  # The cross-entropy, which the VAE trains on.


class Uniform(NamedTuple):
    """A monotone function of t, its derivative and its inverse."""

    value: Curve
    slope: Curve
    inverse: Curve


class SDE(ABC):
    sde_type: ClassVar[SDEType]
    modes: ClassVar[tuple[str, ...]] = MODES
    sigma2_0: float  # σ²(0).

    @abstractmethod
    def g2(self, t: Tensor) -> Tensor:
        """g(t)²."""

    @abstractmethod
    def var(self, t: Tensor) -> Tensor:
        """σ(t)²."""

    @abstractmethod
    def inv_var(self, var: Tensor) -> Tensor:
        """The t at which σ² has this value."""

    @abstractmethod
    def mean_coeff(self, t: Tensor) -> Tensor:
        """m(t)."""

    def f(self, t: Tensor) -> Tensor:
        return -self.g2(t) / 2

    @property
    def end_std(self) -> float:
        """Of the normal density that stands for that of z_1."""
        return 1.0

    def end_log_p(self, z: Tensor) -> Tensor:
        return normal_log_p(z / self.end_std) - math.log(self.end_std)

    def normal_eps_coeff(self, t: Tensor) -> Tensor:
        """c(t), where c·z_t is the best prediction of ε for normal latents."""
        var = self.var(t)
        return var.sqrt() / (var + (1 - self.sigma2_0) * self.mean_coeff(t).square())

    def cross_entropy_const(self, time_eps: float) -> float:
        """½ ln(2πe·σ²(τ)): what each latent element adds to the integral in the cross-entropy."""
        return (LOG_2PI + 1 + _log_var(self, time_eps)) / 2

    def check(self, mode: str, time_eps: float) -> None:
        if mode not in self.modes:
            raise ValueError(f"{self.sde_type} has no mode {mode!r}, only {', '.join(self.modes)}")
        if not 0 <= time_eps < 1:
            raise ValueError(f"time_eps must be at least 0 and below 1, got {time_eps}")
        if time_eps == 0 and self.sigma2_0 == 0:
            raise ValueError("time_eps=0 with sigma2_0=0 gives infinite weights; raise one of them")

    def importance_sample(self, u: Tensor, mode: str, time_eps: float) -> Times:
        """Times in [`time_eps`, 1] from uniform numbers `u`, by the inverse CDF of the mode's density r."""
        self.check(mode, time_eps)
        x = u if u.is_mps else u.double()  # Near t = 1, σ² is within 1e-4 of its limit.
        if mode.endswith("_uniform") or mode == "rescale_iw":
            t, inverse_r = time_eps + (1 - time_eps) * x, torch.full_like(x, 1 - time_eps)
        else:
            uniform = self.uniform_quantity(mode)
            low, high = (uniform.value(x.new_full((), end)) for end in (time_eps, 1.0))
            t = uniform.inverse(torch.lerp(low, high, x)).clamp(time_eps, 1)
            inverse_r = (high - low) / uniform.slope(t)
        var, half_g2 = self.var(t), self.g2(t) / 2
        if mode == "rescale_iw":
            weight = 0.5 / self.var_to_go(t)
        elif mode.startswith("drop_all"):
            weight = torch.ones_like(t)
        else:
            weight = half_g2 / var if mode.startswith("ll") else half_g2
        return Times(t.to(u.dtype), (weight * inverse_r).to(u.dtype), (half_g2 / var * inverse_r).to(u.dtype))

    def var_to_go(self, t: Tensor) -> Tensor:
        """1 − σ²."""
        return 1 - self.var(t)

    def uniform_quantity(self, mode: str) -> Uniform:
        """For an SDE that preserves variance, where dσ²/dt = g²(1 − σ²)."""

        def rate(t: Tensor) -> Tensor:
            return self.g2(t) * self.var_to_go(t)

        if mode == "ll_iw":
            return Uniform(
                lambda t: self.var(t).log(), lambda t: rate(t) / self.var(t), lambda y: self.inv_var(y.exp())
            )
        return Uniform(self.var, rate, self.inv_var)


@lru_cache(maxsize=16)
def _log_var(sde: SDE, t: float) -> float:
    return math.log(sde.var(torch.tensor(t, dtype=torch.float64, device="cpu")))


@dataclass(frozen=True)
class _LinearBeta(SDE):
    beta_start: float = 0.1
    beta_end: float = 20.0
    sigma2_0: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.beta_start < self.beta_end:
            raise ValueError(f"expected 0 < beta_start < beta_end, got {self.beta_start} and {self.beta_end}")
        if not 0 <= self.sigma2_0 < 1:
            raise ValueError(f"sigma2_0 must be at least 0 and below 1, got {self.sigma2_0}")

    def beta(self, t: Tensor) -> Tensor:
        return self.beta_start + (self.beta_end - self.beta_start) * t

    def integral(self, t: Tensor) -> Tensor:
        """B(t), the integral of β from 0."""
        return (self.beta_start + (self.beta_end - self.beta_start) / 2 * t) * t

    def inv_integral(self, integral: Tensor) -> Tensor:
        # This form of the quadratic's root subtracts nothing, so small t keep their digits.
        root = (self.beta_start**2 + 2 * (self.beta_end - self.beta_start) * integral).sqrt()
        return 2 * integral / (self.beta_start + root)

    def f(self, t: Tensor) -> Tensor:
        return -self.beta(t) / 2

    def mean_coeff(self, t: Tensor) -> Tensor:
        return torch.exp(-self.integral(t) / 2)


class VPSDE(_LinearBeta):
    sde_type = "vpsde"

    def g2(self, t: Tensor) -> Tensor:
        return self.beta(t)

    def var(self, t: Tensor) -> Tensor:
        return self.sigma2_0 - (1 - self.sigma2_0) * torch.expm1(-self.integral(t))

    def var_to_go(self, t: Tensor) -> Tensor:
        return (1 - self.sigma2_0) * torch.exp(-self.integral(t))

    def inv_var(self, var: Tensor) -> Tensor:
        return self.inv_integral(-torch.log1p((self.sigma2_0 - var) / (1 - self.sigma2_0)))

    def uniform_quantity(self, mode: str) -> Uniform:
        if mode != "drop_all_iw":
            return super().uniform_quantity(mode)
        span = self.beta_end - self.beta_start
        scale, shift = math.sqrt(span / 2), self.beta_start / span
        # erfc(x) = 2Φ(−√2·x) keeps the digits of the tail, which erf rounds away.
        return Uniform(
            lambda t: torch.erfc(scale * (t + shift)),
            lambda t: -2 / math.sqrt(math.pi) * scale * torch.exp(-(scale * (t + shift)).square()),
            lambda y: -torch.special.ndtri(y / 2) / (math.sqrt(2) * scale) - shift,
        )


class SubVPSDE(_LinearBeta):
    sde_type = "sub_vpsde"

    def g2(self, t: Tensor) -> Tensor:
        return -self.beta(t) * torch.expm1(-2 * self.integral(t))

    def var(self, t: Tensor) -> Tensor:
        return torch.expm1(-self.integral(t)).square() + self.sigma2_0 * torch.exp(-self.integral(t))

    def inv_var(self, var: Tensor) -> Tensor:
        gone = self.sigma2_0 / 2 + (self.sigma2_0**2 / 4 + var - self.sigma2_0).sqrt()  # 1 − exp(−B)
        return self.inv_integral(-torch.log1p(-gone))

    def uniform_quantity(self, mode: str) -> Uniform:
        return VPSDE(self.beta_start, self.beta_end, self.sigma2_0).uniform_quantity(mode)


@dataclass(frozen=True)
class _GeometricVariance(SDE):
    sigma2_min: float
    sigma2_max: float
    sigma2_0: float

    def __post_init__(self) -> None:
        if not 0 < self.sigma2_min < min(self.sigma2_max, 1):
            raise ValueError(f"expected 0 < sigma2_min < sigma2_max and 1, got {self.sigma2_min} and {self.sigma2_max}")

    @property
    def log_ratio(self) -> float:
        return math.log(self.sigma2_max / self.sigma2_min)

    def var_rate(self, t: Tensor) -> Tensor:
        return self.sigma2_min * self.log_ratio * torch.exp(self.log_ratio * t)

    def var(self, t: Tensor) -> Tensor:
        return self.sigma2_0 + self.sigma2_min * torch.expm1(self.log_ratio * t)

    def inv_var(self, var: Tensor) -> Tensor:
        return torch.log1p((var - self.sigma2_0) / self.sigma2_min) / self.log_ratio


class GeometricSDE(_GeometricVariance):
    sde_type = "geometric_sde"
    modes = tuple(mode for mode in MODES if mode != "drop_all_iw")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sigma2_0 < 0 or self.sigma2_max - self.sigma2_min + self.sigma2_0 >= 1:
            raise ValueError("geometric_sde needs sigma2_0 ≥ 0, and sigma2_max − sigma2_min + sigma2_0 below 1")

    def g2(self, t: Tensor) -> Tensor:
        return self.var_rate(t) / self.var_to_go(t)

    def mean_coeff(self, t: Tensor) -> Tensor:
        return (self.var_to_go(t) / (1 - self.sigma2_0)).sqrt()


class VESDE(_GeometricVariance):
    sde_type = "vesde"
    modes = tuple(mode for mode in MODES if mode != "rescale_iw")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sigma2_0 != self.sigma2_min:
            raise ValueError(f"vesde needs sigma2_0 equal to sigma2_min, got {self.sigma2_0} and {self.sigma2_min}")

    def f(self, t: Tensor) -> Tensor:
        return torch.zeros_like(t)

    def g2(self, t: Tensor) -> Tensor:
        return self.var_rate(t)

    def mean_coeff(self, t: Tensor) -> Tensor:
        return torch.ones_like(t)

    @property
    def end_std(self) -> float:
        return math.sqrt(self.sigma2_max)

    def uniform_quantity(self, mode: str) -> Uniform:
        rest = 1 - self.sigma2_min  # Normal latents have the variance σ² + rest at time t.
        if mode == "drop_sigma2t_iw":
            return Uniform(
                lambda t: torch.log(self.var(t) + rest),
                lambda t: self.g2(t) / (self.var(t) + rest),
                lambda y: self.inv_var(y.exp() - rest),
            )
        return Uniform(
            lambda t: -torch.log1p(rest / self.var(t)),
            lambda t: self.g2(t) * rest / (self.var(t) * (self.var(t) + rest)),
            lambda y: self.inv_var(rest / torch.expm1(-y)),
        )


def make_sde(
    sde_type: str,
    *,
    beta_start: float = 0.1,
    beta_end: float = 20.0,
    sigma2_0: float | None = None,
    sigma2_min: float = 3e-5,
    sigma2_max: float | None = None,
) -> SDE:
    """An SDE by name; it ignores the parameters of the others.

    Args:
        beta_start, beta_end: Of `vpsde` and `sub_vpsde`.
        sigma2_min, sigma2_max: Of `geometric_sde`, where the maximum is 0.999 by default, and of `vesde`.
        sigma2_0: By default 0 for the first two and `sigma2_min` for the others.
    """
    if sde_type in ("vpsde", "sub_vpsde"):
        return (VPSDE if sde_type == "vpsde" else SubVPSDE)(beta_start, beta_end, sigma2_0 or 0.0)
    start = sigma2_min if sigma2_0 is None else sigma2_0
    if sde_type == "geometric_sde":
        return GeometricSDE(sigma2_min, 0.999 if sigma2_max is None else sigma2_max, start)
    if sde_type != "vesde":
        raise ValueError(f"sde_type must be one of {', '.join(get_args(SDEType))}, got {sde_type!r}")
    if sigma2_max is None:
        raise ValueError("vesde needs sigma2_max: about the largest squared distance between two latents")
    return VESDE(sigma2_min, sigma2_max, start)
