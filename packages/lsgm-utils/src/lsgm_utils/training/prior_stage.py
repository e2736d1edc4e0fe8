"""Stage 2: training the score-based prior, together with its VAE or on fixed latents."""

import dataclasses
import logging
import math
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lsgm_utils.config import PriorTrainConfig, check_guidance
from lsgm_utils.data.conditions import WithConditions
from lsgm_utils.data.latents import LatentSet
from lsgm_utils.diffusion.ancestral import check_ancestral
from lsgm_utils.diffusion.max_distance import largest_squared_distance
from lsgm_utils.diffusion.objectives import ScoreLosses, score_losses, shared_score_losses
from lsgm_utils.diffusion.sde import SDE
from lsgm_utils.diffusion.trace import require_traceable
from lsgm_utils.evaluation.monitor import Monitor
from lsgm_utils.evaluation.reader import Reader, posterior_draws, posterior_moments
from lsgm_utils.models.building import build_prior, build_sde
from lsgm_utils.models.conditioning import VectorEmbedding
from lsgm_utils.models.lsgm import LSGM
from lsgm_utils.models.vae import VAE, draw
from lsgm_utils.probability.bounds import cross_entropy_normal, sum_log_q
from lsgm_utils.probability.tensors import Shape, normal_log_p, per_channel
from lsgm_utils.stored import Stored, describe
from lsgm_utils.training.inactive_channels import Activity
from lsgm_utils.training.origin import Origin
from lsgm_utils.training.stage import Batch, Stage, group_noise, vae_pass
from lsgm_utils.training.updater import Updater
from trainkeel.checkpoints import cached_rows
from trainkeel.commands import PYTHON_OBJECT
from trainkeel.errors import UserError
from trainkeel.seeding import seed_globals
from trainkeel.torch import Runtime, fingerprint, in_turns
from trainkeel.vision import ImageSet
from trainkeel.vision.data import Subset
from trainkeel.vision.sources import map_npy

log = logging.getLogger(__name__)
# To measure the latents, about this many values are sampled, from a number of examples within these limits.
SURVEYED_VALUES = 2**24
SURVEYED = (256, 4096)


class PriorStage(Stage):
    """Trains a score-based prior, and the VAE too unless `objective.vae` is `frozen`.

    Args:
        origin: The config, the VAE or autoencoder, and the data.
        runtime: The device and the ranks.
        own: The user's own score network, in place of `model.backbone`.
        preset: The preset's name, to store with the model.
        sigma2_max: For a run that continues, the value that `sde.sigma2_max=auto` took when it began.
    """

    def __init__(
        self, origin: Origin, runtime: Runtime, own: Any = None, preset: str | None = None, sigma2_max: Any = "auto"
    ) -> None:
        super().__init__(origin.config, runtime)
        self.origin, self.identity, self.config = origin, origin.identity, origin.config
        self.vae = vae = None if origin.vae is None else self.place(origin.vae)
        self.config, self.sde = self._resolved(own is not None, sigma2_max)
        config, objective = self.config, self.config.objective
        shape = self._latent_shape()
        seed_globals(config.run.seed, "init")
        self.conditions = conditions = origin.train_conditions
        classes, vector_size = ((), 0) if conditions is None else (conditions.classes, conditions.size)
        self.prior = self.place(build_prior(config.model, self.sde, shape, own, classes, vector_size).train())
        self.updater = Updater("prior", self.prior, config.optimizer, "optimizer", config.run.steps)
        self._eps, self._pass = runtime.compiled(self.prior.forward), runtime.compiled(vae_pass)
        self._eps_for_vae = runtime.compiled(self.updater.best.forward) if objective.ema_prior else self._eps
        self.vae_updater = None
        if isinstance(vae, VAE) and objective.vae != "frozen":
            self.vae_updater = Updater("vae", vae.train(), config.vae_optimizer, "vae_optimizer", config.run.steps)
        self.register_updaters([updater for updater in (self.updater, self.vae_updater) if updater])
        self.activity = Activity(self.prior, runtime) if objective.drop_inactive_var else None
        kept = {"vae": vae, "activity": self.activity}
        self.state = {name: part for name, part in kept.items() if part is not None} | dict(self.state)

        self.normal["eps"] = shape
        self.uniform["u"] = ()
        if vae is not None:
            self.normal["group 0"] = shape
        if isinstance(vae, VAE):
            self.add_vae_noise(vae)
        if self.vae_updater and objective.iw_sample_q != "reweight_p_samples":
            # The VAE's loss then has diffusion times and noise of its own.
            self.normal["eps for q"] = shape
            self.uniform["u for q"] = ()
        if conditions is not None:
            self.uniform["label dropout"] = (1,)
        scored = LSGM(self.vae_updater.best if self.vae_updater else vae, self.updater.best)
        self.register_monitor(Monitor(config, runtime, origin.validation, scored, origin.validation_conditions))
        self.info = describe(scored, preset=preset, origin=origin.identity.get("--from", ""))

    def _latent_shape(self) -> Shape:
        if self.vae is None:
            return self.origin.train.shape
        return self.vae.modelled_shape if isinstance(self.vae, VAE) else self.vae.latent_shape

    def _resolved(self, own: bool, sigma2_max: Any) -> tuple[PriorTrainConfig, SDE]:
        """Return the config with its `auto` keys resolved, and its SDE. Refuse keys that do not go together."""
        config, replace = self.config, dataclasses.replace
        sde_config, objective = config.sde, config.objective
        if sde_config.sde_type == "vesde" and sde_config.sigma2_max == "auto":
            if sigma2_max == "auto":
                mean, std = self._scaling()
                sigma2_max = max(largest_squared_distance((self._survey - mean) / std), 1.0)
            sde_config = replace(sde_config, sigma2_max=sigma2_max)
        sde = build_sde(sde_config)
        sigma2_max = getattr(sde, "sigma2_max", sde_config.sigma2_max)
        sde_config = replace(sde_config, sigma2_0=sde.sigma2_0, sigma2_max=sigma2_max)
        if objective.time_eps == "auto":
            objective = replace(objective, time_eps=0.0 if sde.sigma2_0 else 0.01)
        if objective.vae == "auto":
            objective = replace(objective, vae="joint" if isinstance(self.vae, VAE) else "frozen")
        try:
            sde.check(objective.iw_sample_p, float(objective.time_eps))
        except ValueError as error:
            raise UserError(f"objective: {error}") from error
        require_traceable(config.likelihood.trace, math.prod(self._latent_shape()), "likelihood.trace")
        check_guidance(config, config.sampling.guidance)
        if config.sampling.solver == "ancestral":
            check_ancestral(sde.sde_type)
        if sde.sigma2_0 == 0 and 0 in (config.sampling.ode_eps, config.likelihood.ode_eps):
            raise UserError("sampling.ode_eps and likelihood.ode_eps must be above 0 where sde.sigma2_0 is 0")
        model = replace(config.model, backbone=PYTHON_OBJECT) if own else config.model
        return replace(config, run=self.runtime.config, sde=sde_config, objective=objective, model=model), sde

    @cached_property
    def _survey(self) -> Tensor:
        """The latents of evenly spaced training examples, [examples, channels, ...]."""
        count = int(np.clip(SURVEYED_VALUES // math.prod(self._latent_shape()), *SURVEYED))
        reader = Reader(Subset(self.origin.train, count), self.config, self.runtime)
        draws = (z for z, _ in posterior_draws(self.vae, reader))
        return torch.from_numpy(np.concatenate(list(in_turns(draws, len(reader), self.runtime))))

    def _scaling(self) -> tuple[Tensor, Tensor]:
        """Return each latent channel's mean and standard deviation, as [1, channels, 1, ...]. A VAE's are 0 and 1."""
        if isinstance(self.vae, VAE):
            return torch.zeros(()), torch.ones(())
        latents = self._survey.double()
        std, mean = torch.std_mean(latents, [0, *range(2, latents.ndim)], correction=0, keepdim=True)
        if not (mean.isfinite().all() and std.isfinite().all()):
            raise UserError("autoencoder.source gives NaN or infinity for some training images")
        coarse = ((std > 0) & (std < 1e-5 * mean.abs())).flatten().nonzero().flatten().tolist()
        if coarse:
            raise UserError(f"latent channel {coarse[0]} varies too little around its mean for float32; centre it")
        constant = (std.flatten() == 0).nonzero().flatten().tolist()
        if constant:
            log.warning("latent channel %s never varies, so densities have no upper limit", constant[0])
        return mean.float(), std.masked_fill(std == 0, 1).float()

    def initialise(self) -> None:
        self.load_initial_weights("prior", self.updater)
        self._warn_of_another_setting()
        mean, std = self._scaling()
        self.prior.mean.copy_(mean)
        self.prior.std.copy_(std)
        self.prior.active.fill_(True)
        if self.conditions is not None and isinstance(self.prior.embedding, VectorEmbedding):
            surveyed = Subset(self.conditions, SURVEYED[1]).indices
            self.prior.embedding.fit_scale(torch.from_numpy(self.conditions.take(surveyed)))
        self.updater.restart_average()

    def _warn_of_another_setting(self) -> None:
        """Warn if the prior in `run.init_from` was trained with another SDE, other classes or another VAE."""
        path = self.config.run.init_from
        if path is None:
            return
        stored = Stored(path)
        if getattr(stored.config, "sde", self.config.sde) != self.config.sde:
            log.warning("the prior of %s was trained with other sde keys than this run has", path)
        classes = tuple(stored.info["prior"].get("classes", ()))
        if classes and self.prior.classes and classes != self.prior.classes:
            log.warning("the prior of %s was trained with other classes than this run has", path)
        if self.vae is not None and "vae" in stored.info and fingerprint(stored.read("vae")) != fingerprint(self.vae):
            log.warning("the prior of %s was trained with another VAE; to take that one, use --from %s", path, path)

    def prepare(self, folder: Path | None) -> None:
        config, vae, train = self.config, self.vae, self.origin.train
        if self.activity is None:  # The run may have begun with objective.drop_inactive_var.
            self.prior.active.fill_(True)
        # Each image's posterior can be cached if it is one Gaussian, and if neither the VAE nor the image changes.
        plain = vae is not None and (not isinstance(vae, VAE) or vae.has_plain_posterior)
        unchanging = not (self.vae_updater or config.data.flip or config.data.has_random_crops)
        self.cached = plain and unchanging and config.objective.cache
        reader = Reader(Subset(train, None), config, self.runtime)
        if not self.cached:
            self.open_batches(self._with_conditions(train), reader.workers)
            return
        assert vae is not None
        self.uniform.pop("thresholds", None)
        key = [self.identity, fingerprint(vae), config.data.crop, config.run.precision]
        rows = cached_rows(
            folder and folder / "cache" / "posteriors",
            key,
            len(train),
            lambda: in_turns(posterior_moments(vae, reader), len(train), self.runtime, "encoding"),
            self.runtime,
        )
        moments = map_npy(rows) if isinstance(rows, Path) else rows
        self.open_batches(self._with_conditions(LatentSet(train.name, moments, np.arange(len(train)))))

    def _with_conditions(self, examples: ImageSet | LatentSet) -> ImageSet | LatentSet | WithConditions:
        return examples if self.conditions is None else WithConditions(examples, self.conditions)

    def backward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        if self.vae_updater is not None:
            return self._backward_with_vae(self.vae_updater, batch, step)
        with torch.no_grad(), self.runtime.autocast():
            z, log_q = self._frozen_latents(batch)
        self._observe_activity(z, log_q)
        losses = self._losses(self._eps, self.prior.standardise(z), batch)
        self.updater.backward(losses.prior_loss.mean() / self.config.accumulation)
        return {"loss/prior": losses.prior_loss.mean(), "cross_entropy": losses.cross_entropy.mean()}

    def _frozen_latents(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Draw a batch's latents from the frozen encoder. Return them, and their log q if there is a posterior."""
        vae = self.vae
        if vae is None:
            return batch["latents"], None
        if self.cached:
            moments = batch["latents"].unbind(1)  # A deterministic autoencoder has only the mean.
            mu, log_sigma = moments[0], moments[1] if len(moments) > 1 else None
        elif isinstance(vae, VAE):
            x = vae.pixels.prepare(batch["images"], batch.get("thresholds"))
            latents, log_q = vae.encode(x, group_noise(vae, batch))
            return torch.cat(latents[: vae.modelled_groups], 1), torch.cat(log_q[: vae.modelled_groups], 1)
        else:
            mu, log_sigma = vae.moments(batch["images"])
        return (mu, None) if log_sigma is None else draw(mu, log_sigma, batch["group 0"])

    def _backward_with_vae(self, updater: Updater[VAE], batch: Batch, step: int) -> dict[str, Tensor]:
        """Accumulate the gradients of the VAE and the prior, in one backward pass if they share their noise."""
        config, groups = self.config, updater.model.modelled_groups
        with self.runtime.autocast():
            reconstruction, log_q, latents = self._pass(updater.model, batch)
        z = torch.cat(latents[:groups], 1)
        coefficient = self.kl_coefficient(config.kl, step)
        self._observe_activity(z, torch.cat(log_q[:groups], 1))
        # The KL is this plus the cross-entropy of z under the score-based prior.
        rest = sum_log_q(log_q) + cross_entropy_normal(latents[groups:])[0]
        if config.objective.vae == "joint" and "u for q" not in batch:
            prior_loss, cross_entropy = self._losses(self._eps, z, batch, shared_kl_coeff=coefficient)
            loss = (reconstruction + coefficient * rest + prior_loss).mean()
            self.updater.backward(loss / config.accumulation, updater)
        else:
            cross_entropy = self._losses(self._eps_for_vae, z, batch, for_q="u for q" in batch).cross_entropy
            updater.backward((reconstruction + coefficient * (rest + cross_entropy)).mean() / config.accumulation)
            prior_loss = self._losses(self._eps, z.detach(), batch).prior_loss
            self.updater.backward(prior_loss.mean() / config.accumulation)
        kl, reconstruction = (rest + cross_entropy).mean(), reconstruction.mean()
        terms = {"loss/reconstruction": reconstruction, "loss/prior": prior_loss.mean(), "loss/kl": kl}
        return {"nelbo": reconstruction + kl, **terms}

    def _losses(
        self,
        eps_fn: Callable[..., Tensor],
        z: Tensor,
        batch: Batch,
        for_q: bool = False,
        shared_kl_coeff: float | None = None,
    ) -> ScoreLosses:
        """Return the score-matching losses of the latents z.

        Args:
            eps_fn: The network that predicts the noise.
            z: The latents, [batch, channels, ...].
            batch: The chunk, which holds the diffusion times, the noise and any conditions.
            for_q: Whether to use the VAE's own times, noise and importance sampling, and not the prior's.
            shared_kl_coeff: The KL coefficient, if one backward pass is to train both networks.
        """
        objective = self.config.objective
        if "conditions" in batch:
            dropped = batch["label dropout"][:, 0] < self.config.label_dropout
            eps_fn = partial(eps_fn, conditions=batch["conditions"], dropped=dropped)
        options: dict[str, Any] = {"time_eps": objective.time_eps}
        if for_q:
            options |= {"u": batch["u for q"], "noise": batch["eps for q"], "mode": objective.iw_sample_q}
        else:
            options |= {"u": batch["u"], "noise": batch["eps"], "mode": objective.iw_sample_p}
        with self.runtime.autocast():
            if shared_kl_coeff is None:
                return score_losses(eps_fn, self.sde, z, **options)
            return shared_score_losses(eps_fn, self.sde, z, kl_coeff=shared_kl_coeff, **options)

    def _observe_activity(self, z: Tensor, log_q: Tensor | None) -> None:
        if self.activity and log_q is not None:
            self.activity.observe(per_channel(log_q.detach() - normal_log_p(z.detach())))

    def before_update(self, step: int, skip: Tensor) -> dict[str, Any]:
        values: dict[str, Any] = {"active_channels": self.activity.update(step, skip)} if self.activity else {}
        if self.prior.mixing_logit is not None:
            values["prior/mixing"] = self.prior.mixing_logit.detach().sigmoid().mean()
        if self.vae_updater:
            values["kl_coeff"] = self.kl_coefficient(self.config.kl, step)
        return values
