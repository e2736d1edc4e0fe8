"""The SDEs dz = f(t)·z dt + g(t) dw on t in [0, 1], whose solution is z_t = m(t)·z_0 + σ(t)·ε.

Each SDE also knows which density of t suits each weighting of the loss (Vahdat et al., 2021, appendix B). Such a
density is described by the function of t that is uniformly distributed under it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, get_args

import torch
from torch import Tensor

from lsgm_utils.diffusion.config import Mode, SDEType
from lsgm_utils.probability.tensors import LOG_2PI, normal_log_p

MODES: tuple[str, ...] = get_args(Mode)
Curve = Callable[[Tensor], Tensor]


class Times(NamedTuple):
    """Diffusion times, and the weights that make (ε̂ − ε)² an unbiased estimate of each objective. All are [B]."""

    t: Tensor
    w_p: Tensor  # The weight in the prior's objective.
    w_q: Tensor  # The weight in the cross-entropy, on which the VAE trains.


class Uniform(NamedTuple):
    """A monotone function of t that is uniformly distributed, with its derivative and its inverse."""

    value: Curve
    slope: Curve
    inverse: Curve


class SDE(ABC):
    """A forward diffusion, as `make_sde` returns it. Its functions of time work element by element.

    Attributes:
        sde_type: Its name, such as "vpsde".
        modes: The weightings that `importance_sample` accepts.
        sigma2_0: The variance at t = 0.
    """

    sde_type: ClassVar[SDEType]
    modes: ClassVar[tuple[str, ...]] = MODES
    sigma2_0: float

    @abstractmethod
    def g2(self, t: Tensor) -> Tensor:
        """Compute the squared diffusion coefficient.

        Args:
            t: Times from 0 to 1.

        Returns:
            g(t)².
        """

    @abstractmethod
    def var(self, t: Tensor) -> Tensor:
        """Compute the variance of z_t given z_0.

        Args:
            t: Times from 0 to 1.

        Returns:
            σ(t)².
        """

    @abstractmethod
    def inv_var(self, var: Tensor) -> Tensor:
        """Invert `var`.

        Args:
            var: Variances.

        Returns:
            The times at which σ² has these values.
        """

    @abstractmethod
    def mean_coeff(self, t: Tensor) -> Tensor:
        """Compute the factor on z_0 in the mean of z_t.

        Args:
            t: Times from 0 to 1.

        Returns:
            m(t).
        """

    def f(self, t: Tensor) -> Tensor:
        """Compute the drift coefficient.

        Args:
            t: Times from 0 to 1.

        Returns:
            f(t).
        """
        return -self.g2(t) / 2

    @property
    def end_std(self) -> float:
        """The standard deviation of the Gaussian that stands in for the distribution of z_1."""
        return 1.0

    def end_log_p(self, z: Tensor) -> Tensor:
        """Evaluate the Gaussian that stands in for the distribution of z_1.

        Args:
            z: The state at t = 1.

        Returns:
            The log-density of each element.
        """
        return normal_log_p(z / self.end_std) - math.log(self.end_std)

    def normal_eps_coeff(self, t: Tensor) -> Tensor:
        """Compute the best linear prediction of the noise for Gaussian latents.

        Args:
            t: Times from 0 to 1.

        Returns:
            c(t), where c(t)·z_t is that prediction.
        """
        var = self.var(t)
        return var.sqrt() / (var + (1 - self.sigma2_0) * self.mean_coeff(t).square())

    def cross_entropy_const(self, time_eps: float) -> float:
        """Compute the constant that each latent element adds to the cross-entropy.

        Args:
            time_eps: The earliest time, τ.

        Returns:
            ½ ln(2πe·σ²(τ)), in nats.
        """
        var = self.var(torch.tensor(time_eps, dtype=torch.float64, device="cpu"))
        return (LOG_2PI + 1 + math.log(var)) / 2

    def check(self, mode: str, time_eps: float) -> None:
        """Check that this SDE can train with these settings.

        Args:
            mode: The prior's weighting.
            time_eps: The earliest time.

        Raises:
            ValueError: If the SDE lacks the mode, or if `time_eps` is out of range or gives infinite weights.
        """
        if mode not in self.modes:
            raise ValueError(f"{self.sde_type} has no mode {mode!r}, only {', '.join(self.modes)}")
        if not 0 <= time_eps < 1:
            raise ValueError(f"time_eps must be at least 0 and below 1, got {time_eps}")
        if time_eps == 0 and self.sigma2_0 == 0:
            raise ValueError("time_eps=0 with sigma2_0=0 gives infinite weights; raise one of them")

    def importance_sample(self, u: Tensor, mode: str, time_eps: float) -> Times:
        """Turn uniform numbers into diffusion times, through the inverse CDF of the mode's density r(t).

        Args:
            u: Uniform numbers from 0 to 1, [B].
            mode: The prior's weighting and the density of the times, one of `modes`.
            time_eps: The earliest time.

        Returns:
            The times `t`, the prior's weights `w_p` and the cross-entropy's weights `w_q`, each [B]. The weights
            include the factor 1 / r(t).

        Raises:
            ValueError: If `check` refuses the settings.
        """
        self.check(mode, time_eps)
        if u.is_mps:  # Apple's GPUs have neither float64 nor the inverse of the normal CDF.
            return Times(*(values.to(u.device) for values in self.importance_sample(u.cpu(), mode, time_eps)))
        x = u.double()  # Near t = 1, σ² is too close to its limit for float32.
        if mode.endswith("_uniform") or mode == "rescale_iw":
            t = time_eps + (1 - time_eps) * x
            inverse_r = torch.full_like(x, 1 - time_eps)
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
        """Return 1 − σ(t)²."""
        return 1 - self.var(t)

    def uniform_quantity(self, mode: str) -> Uniform:
        """Describe the mode's density of t. This default holds where variance is preserved: dσ²/dt = g²(1 − σ²)."""

        def slope(t: Tensor) -> Tensor:
            return self.g2(t) * self.var_to_go(t)

        if mode != "ll_iw":
            return Uniform(self.var, slope, self.inv_var)
        return Uniform(lambda t: self.var(t).log(), lambda t: slope(t) / self.var(t), lambda y: self.inv_var(y.exp()))


@dataclass(frozen=True)
class _LinearBeta(SDE):
    """The base of the SDEs whose β(t) rises linearly from `beta_start` to `beta_end`."""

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
        """Return B(t), the integral of β from 0 to t."""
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
    """The variance-preserving SDE (Song et al., 2021)."""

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
    """The sub-VP SDE (Song et al., 2021). It draws its times as the VP SDE with the same β does."""

    sde_type = "sub_vpsde"

    def g2(self, t: Tensor) -> Tensor:
        return -self.beta(t) * torch.expm1(-2 * self.integral(t))

    def var(self, t: Tensor) -> Tensor:
        return torch.expm1(-self.integral(t)).square() + self.sigma2_0 * torch.exp(-self.integral(t))

    def inv_var(self, var: Tensor) -> Tensor:
        decayed = self.sigma2_0 / 2 + (self.sigma2_0**2 / 4 + var - self.sigma2_0).sqrt()  # 1 − exp(−B)
        return self.inv_integral(-torch.log1p(-decayed))

    def uniform_quantity(self, mode: str) -> Uniform:
        return VPSDE(self.beta_start, self.beta_end, self.sigma2_0).uniform_quantity(mode)


@dataclass(frozen=True)
class _GeometricVariance(SDE):
    """The base of the SDEs whose variance grows geometrically from `sigma2_min` to `sigma2_max`."""

    sigma2_min: float
    sigma2_max: float
    sigma2_0: float

    def __post_init__(self) -> None:
        if not 0 < self.sigma2_min < min(self.sigma2_max, 1):
            raise ValueError(f"expected 0 < sigma2_min < sigma2_max and 1, got {self.sigma2_min} and {self.sigma2_max}")

    @property
    def log_ratio(self) -> float:
        return math.log(self.sigma2_max / self.sigma2_min)

    def var_slope(self, t: Tensor) -> Tensor:
        return self.sigma2_min * self.log_ratio * torch.exp(self.log_ratio * t)

    def var(self, t: Tensor) -> Tensor:
        return self.sigma2_0 + self.sigma2_min * torch.expm1(self.log_ratio * t)

    def inv_var(self, var: Tensor) -> Tensor:
        return torch.log1p((var - self.sigma2_0) / self.sigma2_min) / self.log_ratio


class GeometricSDE(_GeometricVariance):
    """The geometric variance-preserving SDE (Vahdat et al., 2021)."""

    sde_type = "geometric_sde"
    modes = tuple(mode for mode in MODES if mode != "drop_all_iw")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sigma2_0 < 0 or self.sigma2_max - self.sigma2_min + self.sigma2_0 >= 1:
            raise ValueError("geometric_sde needs sigma2_0 ≥ 0, and sigma2_max − sigma2_min + sigma2_0 below 1")

    def g2(self, t: Tensor) -> Tensor:
        return self.var_slope(t) / self.var_to_go(t)

    def mean_coeff(self, t: Tensor) -> Tensor:
        return (self.var_to_go(t) / (1 - self.sigma2_0)).sqrt()


class VESDE(_GeometricVariance):
    """The variance-exploding SDE (Song et al., 2021), which has no drift."""

    sde_type = "vesde"
    modes = tuple(mode for mode in MODES if mode != "rescale_iw")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sigma2_0 != self.sigma2_min:
            raise ValueError(f"vesde needs sigma2_0 equal to sigma2_min, got {self.sigma2_0} and {self.sigma2_min}")

    def f(self, t: Tensor) -> Tensor:
        return torch.zeros_like(t)

    def g2(self, t: Tensor) -> Tensor:
        return self.var_slope(t)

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
    """Create an SDE by name. Parameters that belong to other kinds of SDE are ignored.

    Args:
        sde_type: "vpsde", "sub_vpsde", "geometric_sde" or "vesde".
        beta_start: β(0) of `vpsde` and `sub_vpsde`.
        beta_end: β(1) of `vpsde` and `sub_vpsde`.
        sigma2_0: The variance at t = 0. It defaults to 0 for those two, and to `sigma2_min` for the others.
        sigma2_min: The smallest variance of `geometric_sde` and `vesde`.
        sigma2_max: Their largest variance. It defaults to 0.999 for `geometric_sde`, and `vesde` requires it.

    Returns:
        The SDE.

    Raises:
        ValueError: If the name is unknown, or a parameter is missing or out of range.

    Example:
        >>> make_sde("vpsde").var(torch.tensor([0.0, 0.5]))
        tensor([0.0000, 0.9209])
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
