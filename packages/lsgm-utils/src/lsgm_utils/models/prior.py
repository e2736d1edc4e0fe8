"""The score-based prior: a network's correction to the score of a normal density (Vahdat et al., 2021, section 3.2)."""

import torch
from torch import Tensor, nn

from lsgm_utils.diffusion.ancestral import ancestral_sample
from lsgm_utils.diffusion.config import LikelihoodConfig, SamplingConfig
from lsgm_utils.diffusion.ode import Likelihood, Sampled, ode_nll, ode_sample
from lsgm_utils.diffusion.sde import SDE
from lsgm_utils.models.config import PriorConfig
from lsgm_utils.models.vae import Shape
from lsgm_utils.probability.tensors import full_precision, per_row

INACTIVE_LOGIT = -15.0


def get_mixed_prediction(
    mixed_prediction: bool, param: Tensor, mixing_logit: Tensor | None, mixing_component: Tensor | None = None
) -> Tensor:
    """(1 − a)·component + a·param with a = sigmoid(logit); `param` itself if mixing is off."""
    if not mixed_prediction:
        return param
    if mixing_logit is None or mixing_component is None:
        raise ValueError("mixed prediction needs mixing_logit and mixing_component")
    return mixing_component + mixing_logit.sigmoid() * (param - mixing_component)


def mask_inactive_variables(x: Tensor, is_active: Tensor) -> Tensor:
    return x * is_active


class ScorePrior(nn.Module):
    """Called as ε̂(z_t, t) on standardised latents [B, *shape]. `sample` and `nll` are in the latents' own units.

    Attributes:
        active: The channels that the network sees and predicts; the others are N(0, 1).
        mean, std: Of each channel. They are 0 and 1 for a VAE's latents, which need no standardising.
    """

    active: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, config: PriorConfig, network: nn.Module, sde: SDE, shape: Shape) -> None:
        super().__init__()
        self.config, self.network, self.sde, self.shape = config, network, sde, shape
        ones = torch.ones(1, shape[0], *[1] * (len(shape) - 1))
        self.mixing_logit = nn.Parameter(config.mixing_logit_init * ones) if config.mixed_prediction else None
        self.register_buffer("active", ones.bool())
        self.register_buffer("mean", 0 * ones)
        self.register_buffer("std", ones)

    def forward(self, z: Tensor, t: Tensor) -> Tensor:
        param = full_precision(self.network(mask_inactive_variables(z, self.active), t))
        if self.mixing_logit is None:
            return param
        logit = self.mixing_logit.masked_fill(~self.active, INACTIVE_LOGIT)
        return get_mixed_prediction(True, param, logit, per_row(self.sde.normal_eps_coeff(t), z) * z)

    def standardise(self, z: Tensor) -> Tensor:
        return (z - self.mean) / self.std

    def sample(self, n: int, config: SamplingConfig, generator: torch.Generator | None = None) -> Sampled:
        z1 = config.temperature * self.sde.end_std * normal_noise((n, *self.shape), self.mean, generator)
        if config.solver == "ancestral":
            steps, variance, temperature = config.steps or 1000, config.variance, config.temperature
            z, nfe = ancestral_sample(
                self, self.sde, z1, steps=steps, variance=variance, temperature=temperature, generator=generator
            )
        else:
            z, nfe = ode_sample(self, self.sde, z1, solver=config.solver, **config.ode_options())
        return Sampled(z * self.std + self.mean, nfe)

    def probes(self, n: int, config: LikelihoodConfig, generator: torch.Generator | None = None) -> Tensor:
        """Rademacher vectors for `nll` of `n` latents."""
        return (normal_noise((config.probes, n, *self.shape), self.mean, generator) < 0) * 2.0 - 1

    def nll(self, z: Tensor, config: LikelihoodConfig, probes: Tensor | None = None) -> Likelihood:
        options = {"trace": config.trace, "solver": config.solver, **config.ode_options()}
        found = ode_nll(
            self, self.sde, self.standardise(z), probes=config.probes if probes is None else probes, **options
        )
        return found._replace(nll=found.nll + self.std.log().expand(1, *self.shape).sum())


def normal_noise(shape: Shape, like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Drawn where the generator lives, so that a seed means the same on every device."""
    device = like.device if generator is None else generator.device
    return torch.randn(shape, dtype=like.dtype, device=device, generator=generator).to(like.device)
