"""The score-based prior, in which a network corrects the score of a Gaussian (Vahdat et al., 2021, section 3.2)."""

from functools import partial

import torch
from torch import Tensor, nn

from lsgm_utils.diffusion.ancestral import ancestral_sample
from lsgm_utils.diffusion.config import LikelihoodConfig, SamplingConfig, ode_options
from lsgm_utils.diffusion.multistep import DEFAULT_STEPS, unipc_sample
from lsgm_utils.diffusion.objectives import EpsFn
from lsgm_utils.diffusion.ode import Likelihood, Sampled, ode_nll, ode_sample
from lsgm_utils.diffusion.sde import SDE
from lsgm_utils.models.conditioning import ClassEmbedding, Embedding, VectorEmbedding
from lsgm_utils.models.config import PriorConfig
from lsgm_utils.probability.tensors import Shape, full_precision, normal_noise, per_row
from trainkeel.errors import UserError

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
        embedding: For a conditional prior, the module that embeds labels or vectors. Its output is the network's
            third argument, which is zero for the null condition.

    Attributes:
        classes: The names of the classes that it is conditioned on, if any. The label `len(classes)` is the null class.
        vector_size: The size of the vectors that it is conditioned on, or 0.
        active: A mask of the channels that the network sees and predicts. The others are modelled as N(0, 1).
        mean: Each channel's mean. It is 0 for a VAE's latents, which need no standardising.
        std: Each channel's standard deviation. It is 1 for a VAE's latents.
    """

    active: Tensor
    mean: Tensor
    std: Tensor

    def __init__(
        self, config: PriorConfig, network: nn.Module, sde: SDE, shape: Shape, embedding: Embedding | None = None
    ) -> None:
        super().__init__()
        self.config, self.network, self.sde, self.shape = config, network, sde, shape
        self.embedding = embedding
        self.classes = embedding.classes if isinstance(embedding, ClassEmbedding) else ()
        self.vector_size = embedding.size if isinstance(embedding, VectorEmbedding) else 0
        ones = torch.ones(1, shape[0], *[1] * (len(shape) - 1))
        self.mixing_logit = nn.Parameter(config.mixing_logit_init * ones) if config.mixed_prediction else None
        self.register_buffer("active", ones.bool())
        self.register_buffer("mean", 0 * ones)
        self.register_buffer("std", ones)

    def forward(self, z: Tensor, t: Tensor, conditions: Tensor | None = None, dropped: Tensor | None = None) -> Tensor:
        """Predict the noise in diffused latents.

        Args:
            z: The diffused, standardised latents, [B, *shape].
            t: The times, [B].
            conditions: For a conditional prior, labels [B] or vectors [B, D]. None is the null condition.
            dropped: A mask [B] of the examples that get the null condition in place of their own.

        Returns:
            The mixed prediction ε̂, [B, *shape].
        """
        inputs = [mask_inactive_variables(z, self.active), t]
        if self.embedding is not None:
            embedded = z.new_zeros(len(z), self.embedding.width) if conditions is None else self.embedding(conditions)
            inputs.append(embedded if dropped is None else embedded.masked_fill(dropped[:, None], 0))
        param = full_precision(self.network(*inputs))
        if self.mixing_logit is None:
            return param
        logit = self.mixing_logit.masked_fill(~self.active, INACTIVE_LOGIT)
        return get_mixed_prediction(True, param, logit, per_row(self.sde.normal_eps_coeff(t), z) * z)

    def _eps_fn(
        self, count: int, conditions: Tensor | None, guidance: float = 1.0, guide: "ScorePrior | None" = None
    ) -> EpsFn:
        """Return the noise predictor for `count` latents with these conditions.

        Guidance extrapolates from a weaker prediction through this one. The weaker one is that for the null condition
        (Ho and Salimans, 2022) or, in autoguidance, that of the `guide` for the same conditions (Karras et al., 2024).
        """
        if conditions is not None:
            if self.embedding is None:
                raise UserError("conditions were given, but this prior was trained without model.conditioning")
            conditions = self.embedding.checked(conditions, count)
        strong = partial(self, conditions=conditions)
        if guide is None and self.embedding is None and guidance != 1:
            raise UserError(f"a guidance of {guidance:g} needs a conditional prior or a guide")
        if guidance == 1 or (guide is None and conditions is None):
            return strong
        weak = self if guide is None else partial(guide, conditions=conditions)
        return lambda z, t: torch.lerp(weak(z, t), strong(z, t), guidance)

    def standardise(self, z: Tensor) -> Tensor:
        """Bring latents to the scale on which the prior is trained.

        Args:
            z: Latents in their own units, [B, *shape].

        Returns:
            (z − mean) / std.
        """
        return (z - self.mean) / self.std

    def sample(
        self,
        n: int,
        config: SamplingConfig,
        generator: torch.Generator | None = None,
        *,
        conditions: Tensor | None = None,
        guide: "ScorePrior | None" = None,
    ) -> Sampled:
        """Draw latents.

        Args:
            n: The number of latents.
            config: The solver, the temperature and the scale of guidance.
            generator: The source of the noise.
            conditions: For a conditional prior, labels [n] or vectors [n, D]. None is the null condition.
            guide: A weaker prior on the same latents, which guidance then uses in place of the null condition.

        Returns:
            The latents `z` in their own units, [n, *shape], and the number of evaluations `nfe`. With guidance, each
            evaluation is two passes through a network.

        Raises:
            UserError: If the conditions or the guidance do not suit this prior.
            SolverError: If the ODE cannot be solved.
        """
        eps_fn = self._eps_fn(n, conditions, config.guidance, guide)
        z1 = config.temperature * self.sde.end_std * normal_noise((n, *self.shape), self.mean, generator)
        if config.solver == "ancestral":
            steps, variance, temperature = config.steps or 1000, config.variance, config.temperature
            z, nfe = ancestral_sample(
                eps_fn, self.sde, z1, steps=steps, variance=variance, temperature=temperature, generator=generator
            )
        elif config.solver == "unipc":
            z, nfe = unipc_sample(eps_fn, self.sde, z1, steps=config.steps or DEFAULT_STEPS, ode_eps=config.ode_eps)
        else:
            z, nfe = ode_sample(eps_fn, self.sde, z1, **ode_options(config))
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

    def nll(
        self, z: Tensor, config: LikelihoodConfig, probes: Tensor | None = None, *, conditions: Tensor | None = None
    ) -> Likelihood:
        """Compute the negative log-density of latents.

        Args:
            z: Latents in their own units, [B, *shape].
            config: The solver and the kind of trace.
            probes: What `probes` has returned. By default they are drawn at random.
            conditions: For a conditional prior, labels [B] or vectors [B, D]. None is the null condition.

        Returns:
            `nll` in nats [B], `nfe` and `standard_error`, as from `ode_nll`.

        Raises:
            SolverError: If the ODE cannot be solved.
        """
        vectors = config.probes if probes is None else probes
        eps_fn = self._eps_fn(len(z), conditions)
        found = ode_nll(
            eps_fn, self.sde, self.standardise(z), trace=config.trace, probes=vectors, **ode_options(config)
        )
        log_determinant = self.std.log().expand(1, *self.shape).sum()  # Standardising is a change of variables.
        return found._replace(nll=found.nll + log_determinant)
