"""A trained model, which consists of an autoencoder and a prior on its latents."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lsgm_utils.diffusion.config import LikelihoodConfig, SamplingConfig
from lsgm_utils.diffusion.sde import SDE
from lsgm_utils.models.autoencoder import Autoencoder
from lsgm_utils.models.latents import decode_groups, encode_groups
from lsgm_utils.models.normalisation import batch_statistics
from lsgm_utils.models.prior import ScorePrior
from lsgm_utils.models.vae import VAE
from lsgm_utils.probability.bounds import cross_entropy_normal, kl_per_group_vada
from lsgm_utils.probability.tensors import normal_noise
from trainkeel.errors import UserError


class Bound(NamedTuple):
    """The terms of the bound in nats, for K draws from the posteriors of B images."""

    reconstruction: Tensor  # −log p(x | z), [K, B].
    kl: Tensor  # log q − log p under the model's prior, [K, B].
    group_kl: Tensor  # Each group's KL to N(0, 1), [B, G].
    channel_kl: Tensor  # The KL to N(0, 1) of all groups' channels, averaged over the batch.
    trace_error: Tensor | None  # The standard error that the probes leave in each NELBO, [B], if it is known.
    nfe: float  # The mean number of evaluations of the prior in one ODE solve.

    @property
    def nelbo(self) -> Tensor:
        """The negative ELBO, [B]. In expectation it is an upper bound on −log p(x)."""
        return (self.reconstruction + self.kl).mean(0)

    @property
    def importance_weighted(self) -> Tensor:
        """The importance-weighted bound (Burda et al., 2016), [B]. Noise in the trace biases it low."""
        return -(-self.reconstruction - self.kl).logsumexp(0) + math.log(len(self.kl))


class LSGM(nn.Module):
    """An autoencoder and the prior on its latents. Images are [B, C, H, W] in [−1, 1], without padding.

    Args:
        vae: A `VAE`, an external autoencoder, or None for a prior that was trained on an array.
        prior: The score-based prior, or None after stage 1, where all latents are N(0, 1).
        sampling: The default settings of `sample`.
        likelihood: The default settings of `bound`.
    """

    def __init__(
        self,
        vae: VAE | Autoencoder | None,
        prior: ScorePrior | None = None,
        sampling: SamplingConfig | None = None,
        likelihood: LikelihoodConfig | None = None,
    ) -> None:
        super().__init__()
        self.vae, self.prior = vae, prior
        self.sampling, self.likelihood = sampling or SamplingConfig(), likelihood or LikelihoodConfig()

    @property
    def sde(self) -> SDE | None:
        """The prior's diffusion, or None if there is no score-based prior."""
        return None if self.prior is None else self.prior.sde

    @torch.no_grad()
    def sample(
        self,
        n: int,
        config: SamplingConfig | None = None,
        generator: torch.Generator | None = None,
        *,
        conditions: Tensor | None = None,
        guide: ScorePrior | None = None,
    ) -> Tensor:
        """Draw latents from the prior and decode them.

        Args:
            n: The number of samples.
            config: Settings to use in place of `self.sampling`.
            generator: The source of the noise.
            conditions: For a conditional prior, labels [n] or vectors [n, D]. None is the null condition.
            guide: A weaker prior on the same latents, which guidance then uses in place of the null condition.

        Returns:
            The decoder's mean images, [n, C, H, W]. A model without an autoencoder returns the latents.

        Raises:
            UserError: If the conditions or the guidance do not suit the prior.
            SolverError: If the ODE cannot be solved.
        """
        config, vae = config or self.sampling, self.vae
        latents = []
        if self.prior is not None:
            latents.append(self.prior.sample(n, config, generator, conditions=conditions, guide=guide).z)
        elif conditions is not None or guide is not None or config.guidance != 1:
            raise UserError("conditions and guidance need a score-based prior, and this model is a VAE alone")
        if not isinstance(vae, VAE):
            return latents[0] if vae is None else decode_groups(vae, latents)
        latents = list(latents[0].chunk(vae.modelled_groups, 1)) if latents else []
        for shape in vae.latent_shapes[len(latents) :]:  # The groups that no score-based prior models are N(0, 1).
            latents.append(config.temperature * normal_noise((n, *shape), next(vae.parameters()), generator))
        with batch_statistics(vae, config.batch_statistics):
            return decode_groups(vae, latents)

    @torch.no_grad()
    def reconstruct(self, images: Tensor, thresholds: Tensor | None = None) -> Tensor:
        """Encode images without noise, and decode them again.

        Args:
            images: The images, [B, C, H, W].
            thresholds: For a VAE that binarises, the value in [0, 1] above which each pixel is on. By default they
                are drawn at random.

        Returns:
            The decoder's mean images, [B, C, H, W].

        Raises:
            UserError: If the model has no autoencoder.
        """
        vae = self.vae
        if vae is None:
            raise UserError("this prior was trained on an array of latents, so it has no autoencoder")
        return decode_groups(vae, encode_groups(vae, images, thresholds))

    @torch.no_grad()
    def bound(
        self,
        images: Tensor,
        config: LikelihoodConfig | None = None,
        generator: torch.Generator | None = None,
        thresholds: Tensor | None = None,
        *,
        conditions: Tensor | None = None,
    ) -> Bound:
        """Compute the variational bound of images, with the prior's density from the probability-flow ODE.

        Args:
            images: The images, [B, C, H, W].
            config: Settings to use in place of `self.likelihood`.
            generator: The source of the noise.
            thresholds: For a VAE that binarises, the value in [0, 1] above which each pixel is on. By default they are
                drawn at random.
            conditions: For a conditional prior, labels [B] or vectors [B, D], which make it a bound on p(x | c).

        Returns:
            The bound's terms in nats. Its `nelbo` and `importance_weighted` are [B].

        Raises:
            UserError: If the model has no VAE, or the images have another shape or range.
            SolverError: If the ODE cannot be solved.
        """
        config, vae, prior = config or self.likelihood, self.vae, self.prior
        if not isinstance(vae, VAE):
            raise UserError("only a VAE's decoder has a likelihood; for the density of latents, use prior.nll")
        if prior is None and conditions is not None:
            raise UserError("conditions need a score-based prior, and this model is a VAE alone")
        if tuple(images.shape[1:]) != tuple(vae.shape):
            raise UserError(f"expected images [B, {', '.join(map(str, vae.shape))}], got {list(images.shape)}")
        if vae.config.decoder_dist != "normal" and images.abs().max() > 1.001:
            raise UserError(f"expected images in [-1, 1], got values up to {images.abs().max():g}")
        if thresholds is None and vae.pixels.binarise and generator is not None:
            thresholds = torch.rand(images.shape, generator=generator, device=generator.device).to(images)
        x = vae.pixels.prepare(images, thresholds)
        features = vae.bottom_up(x)
        # All draws for an image share their probes. Noise that they have in common does not bias the K-draw estimate.
        probes = None if prior is None else prior.probes(len(x), config, generator)
        reconstruction, kl, groups, channels, solves = [], [], [], [], []
        for _ in range(config.draws):
            noise = [normal_noise((len(x), *shape), x, generator) for shape in vae.latent_shapes]
            output, log_q, latents = vae.top_down(features, noise)
            by_group, _, by_channel = kl_per_group_vada(log_q, cross_entropy_normal(latents)[1], reduction="sum")
            reconstruction.append(vae.reconstruction_nats(output, x))
            groups.append(torch.stack(by_group, 1))
            channels.append(torch.cat(by_channel))
            kl.append(groups[-1].sum(1))
            if prior is not None:  # For the modelled groups, the prior's density replaces that of N(0, 1).
                z = torch.cat(latents[: vae.modelled_groups], 1)
                solves.append(prior.nll(z, config, probes, conditions=conditions))
                kl[-1] = kl[-1] + solves[-1].nll - cross_entropy_normal([z])[0]
        errors = [solve.standard_error for solve in solves if solve.standard_error is not None]
        return Bound(
            torch.stack(reconstruction),
            torch.stack(kl),
            torch.stack(groups).mean(0),
            torch.stack(channels).mean(0),
            torch.stack(errors).mean(0) if errors else None,
            sum(solve.nfe for solve in solves) / config.draws,
        )
