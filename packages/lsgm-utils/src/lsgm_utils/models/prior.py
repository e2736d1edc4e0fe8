"""The score-based prior, in which a network corrects the score of a Gaussian (Vahdat et al., 2021, section 3.2)."""

import torch
from torch import Tensor, nn

from lsgm_utils.diffusion.ancestral import ancestral_sample
from lsgm_utils.diffusion.config import LikelihoodConfig, SamplingConfig, ode_options
from lsgm_utils.diffusion.ode import Likelihood, Sampled, ode_nll, ode_sample
from lsgm_utils.diffusion.sde import SDE
from lsgm_utils.models.config import PriorConfig
from lsgm_utils.probability.tensors import Shape, full_precision, normal_noise, per_row

INACTIVE_LOGIT = -15.0  # With this mixing logit, the network has no say in a channel.


def get_mixed_prediction(
    mixed_prediction: bool, param: Tensor, mixing_logit: Tensor | None, mixing_component: Tensor | None = None
) -> Tensor:
    """Mix a network's prediction of the noise with that of a Gaussian.

    Args:
        mixed_prediction: Whether to mix at all.
        param: The network's prediction, [B, C, ...].
        mixing_logit: The logit of the network's weight a, which broadcasts against `param`.
        mixing_component: The Gaussian's prediction, shaped like `param`.

    Returns:
        (1 − a)·mixing_component + a·param, or `param` itself without mixing.

    Raises:
        ValueError: If mixing is on and the logit or the component is missing.
    """
    if not mixed_prediction:
        return param
    if mixing_logit is None or mixing_component is None:
        raise ValueError("mixed prediction needs mixing_logit and mixing_component")
    return mixing_component + mixing_logit.sigmoid() * (param - mixing_component)


def mask_inactive_variables(x: Tensor, is_active: Tensor) -> Tensor:
    """Set the inactive latent variables to zero.

    Args:
        x: The latents, [B, C, ...].
        is_active: A mask that broadcasts against `x`.

    Returns:
        The masked latents.
    """
    return x * is_active


class ScorePrior(nn.Module):
    """A diffusion model of latents.

    Calling it predicts the noise in standardised latents. `sample` and `nll` work in the latents' own units.

    Args:
        config: The `model.` keys of stage 2.
        network: A module from z_t [B, *shape] and t [B] to a tensor shaped like z_t.
        sde: The diffusion.
        shape: The shape of one latent, channels first.

    Attributes:
        active: A mask of the channels that the network sees and predicts. The others are modelled as N(0, 1).
        mean: Each channel's mean. It is 0 for a VAE's latents, which need no standardising.
        std: Each channel's standard deviation. It is 1 for a VAE's latents.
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
        """Predict the noise in diffused latents.

        Args:
            z: The diffused, standardised latents, [B, *shape].
            t: The times, [B].

        Returns:
            The mixed prediction ε̂, [B, *shape].
        """
        param = full_precision(self.network(mask_inactive_variables(z, self.active), t))
        if self.mixing_logit is None:
            return param
        logit = self.mixing_logit.masked_fill(~self.active, INACTIVE_LOGIT)
        return get_mixed_prediction(True, param, logit, per_row(self.sde.normal_eps_coeff(t), z) * z)

    def standardise(self, z: Tensor) -> Tensor:
        """Bring latents to the scale on which the prior is trained.

        Args:
            z: Latents in their own units, [B, *shape].

        Returns:
            (z − mean) / std.
        """
        return (z - self.mean) / self.std

    def sample(self, n: int, config: SamplingConfig, generator: torch.Generator | None = None) -> Sampled:
        """Draw latents.

        Args:
            n: The number of latents.
            config: The solver and the temperature.
            generator: The source of the noise.

        Returns:
            The latents `z` in their own units, [n, *shape], and the number of network evaluations `nfe`.

        Raises:
            SolverError: If the ODE cannot be solved.
        """
        z1 = config.temperature * self.sde.end_std * normal_noise((n, *self.shape), self.mean, generator)
        if config.solver == "ancestral":
            steps, variance, temperature = config.steps or 1000, config.variance, config.temperature
            z, nfe = ancestral_sample(
                self, self.sde, z1, steps=steps, variance=variance, temperature=temperature, generator=generator
            )
        else:
            z, nfe = ode_sample(self, self.sde, z1, **ode_options(config))
        return Sampled(z * self.std + self.mean, nfe)

    def probes(self, n: int, config: LikelihoodConfig, generator: torch.Generator | None = None) -> Tensor:
        """Draw Rademacher probes for `nll`.

        Args:
            n: The number of latents to be scored.
            config: The settings, which give the number of probes.
            generator: The source of the noise.

        Returns:
            The probes, [config.probes, n, *shape].
        """
        return (normal_noise((config.probes, n, *self.shape), self.mean, generator) < 0) * 2.0 - 1

    def nll(self, z: Tensor, config: LikelihoodConfig, probes: Tensor | None = None) -> Likelihood:
        """Compute the negative log-density of latents.

        Args:
            z: Latents in their own units, [B, *shape].
            config: The solver and the kind of trace.
            probes: What `probes` has returned. By default they are drawn at random.

        Returns:
            `nll` in nats [B], `nfe` and `standard_error`, as from `ode_nll`.

        Raises:
            SolverError: If the ODE cannot be solved.
        """
        vectors = config.probes if probes is None else probes
        found = ode_nll(self, self.sde, self.standardise(z), trace=config.trace, probes=vectors, **ode_options(config))
        log_determinant = self.std.log().expand(1, *self.shape).sum()  # Standardising is a change of variables.
        return found._replace(nll=found.nll + log_determinant)
