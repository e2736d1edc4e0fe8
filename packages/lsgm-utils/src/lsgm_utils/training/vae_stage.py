"""Stage 1: training the VAE, with N(0, 1) as the prior of every latent group."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lsgm_utils.config import TrainConfig
from lsgm_utils.evaluation.monitor import Monitor
from lsgm_utils.models.building import build_vae
from lsgm_utils.models.config import VAEConfig
from lsgm_utils.models.lsgm import LSGM
from lsgm_utils.probability.bounds import vae_terms
from lsgm_utils.stored import describe
from lsgm_utils.training.balancing import balancing_weights, kl_balancer_coeff, kl_per_group
from lsgm_utils.training.stage import Batch, Stage, vae_pass
from lsgm_utils.training.updater import Updater
from trainkeel.commands import PYTHON_OBJECT
from trainkeel.errors import UserError
from trainkeel.seeding import seed_globals
from trainkeel.torch import Runtime
from trainkeel.vision import ImageData, ImageSet
from trainkeel.vision.data import EIGHT_BIT, data_identity, workers_for

log = logging.getLogger(__name__)


class VAEStage(Stage):
    """Trains a VAE on the negative ELBO, with KL warm-up and balancing.

    Args:
        config: The config of `train`.
        data: The training and held-out images.
        runtime: The device and the ranks.
        own: The user's own encoder and decoder, in place of `model.backbone`.
        preset: The preset's name, to store with the model.
    """

    def __init__(
        self, config: TrainConfig, data: ImageData, runtime: Runtime, own: Any = None, preset: str | None = None
    ) -> None:
        super().__init__(config, runtime)
        model = _resolved(config.model, data.train, own is not None)
        self.config = config = dataclasses.replace(config, run=runtime.config, data=data.config, model=model)
        seed_globals(config.run.seed, "init")
        self.vae = vae = self.place(build_vae(model, data.train.shape, own).train())
        self._pass = runtime.compiled(vae_pass)
        self.alpha = None  # The groups' coefficients, if their KL is balanced.
        if config.kl.balance != "off" and len(vae.latent_shapes) > 1:
            scales = vae.groups_per_scale
            self.alpha = kl_balancer_coeff(len(scales), scales, config.kl.balance).to(runtime.device)
        self.updater = Updater("vae", vae, config.optimizer, "optimizer", config.run.steps)
        self.register_updaters([self.updater])
        self.add_vae_noise(vae)
        self._change_of_size = data.train.change_of_size()
        self.open_batches(data.train, workers_for(data.train, data.config.workers))
        self.register_monitor(Monitor(config, runtime, data.validation, LSGM(self.updater.best)))
        self.info, self.identity = describe(LSGM(vae), preset=preset), data_identity(data)

    def initialise(self) -> None:
        self.load_initial_weights("vae", self.updater)

    def prepare(self, folder: Path | None) -> None:
        if self._change_of_size:
            log.info("%s", self._change_of_size)
        if self.vae.pixels.binarise:
            log.info("the images are binarised; model.decoder_dist=dl would keep their levels")

    def backward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        with self.runtime.autocast():
            reconstruction, log_q, latents = self._pass(self.vae, batch)
        group_kl = vae_terms(log_q, latents)[2]
        sizes, kl = kl_per_group(torch.stack(group_kl, 1))
        coefficient = self.kl_coefficient(self.config.kl, step)
        weighted = kl
        if self.alpha is not None and coefficient < 1:
            weighted = kl * balancing_weights(self.runtime.sum(sizes.detach().clone()), self.alpha)
        reconstruction = reconstruction.mean()
        self.updater.backward((reconstruction + coefficient * weighted.sum()) / self.config.accumulation)
        return {"nelbo": reconstruction + kl.sum(), "loss/kl": kl.sum(), "loss/reconstruction": reconstruction}

    def before_update(self, step: int, skip: Tensor) -> dict[str, Any]:
        return {"kl_coeff": self.kl_coefficient(self.config.kl, step)}


def _resolved(config: VAEConfig, images: ImageSet, own: bool) -> VAEConfig:
    """Return the model config with `decoder_dist=auto` resolved from a sample of the images."""
    if own:
        config = dataclasses.replace(config, backbone=PYTHON_OBJECT)
    sampled = np.unique(np.linspace(0, len(images) - 1, 64).astype(np.int64))
    levels = np.unique(images.load_batch(sampled)["images"])
    if tuple(images.intensity_range) == EIGHT_BIT and -1 < levels[-1] < -0.99:
        # As grey levels, such images are almost black, and any model of them would seem nearly perfect.
        raise UserError(f"{images.name} holds only 0 and 1 of 255; for binary data set data.intensity_range=[0,1]")
    if config.decoder_dist != "auto":
        return config
    if images.shape[0] == 1 and levels.tolist() == [-1, 1]:
        return dataclasses.replace(config, decoder_dist="bin")
    if tuple(images.intensity_range) != EIGHT_BIT:
        return dataclasses.replace(config, decoder_dist="normal")
    if images.shape[0] == 1 and config.num_x_bits == 8:
        return dataclasses.replace(config, decoder_dist="bin")
    # With a smaller network than NVAE, the mixture of logistics would take most of a step's time.
    mixture = images.shape[0] == 3 and config.backbone == "nvae"
    return dataclasses.replace(config, decoder_dist="dml" if mixture else "dl")
