"""The scores and pictures that a run logs."""

import dataclasses
import logging
from typing import Any

import numpy as np
import torch

from lsgm_utils.config import StageConfig
from lsgm_utils.data.conditions import Conditions
from lsgm_utils.data.latents import LatentSet
from lsgm_utils.data.pixels import fixed_thresholds
from lsgm_utils.diffusion.ode import SolverError
from lsgm_utils.evaluation.likelihood import likelihood_scores
from lsgm_utils.evaluation.plots import kl_figure, scatter_figure
from lsgm_utils.evaluation.reader import Reader
from lsgm_utils.evaluation.samples import sample_conditions
from lsgm_utils.models.lsgm import LSGM
from lsgm_utils.models.vae import VAE
from trainkeel.errors import RunError
from trainkeel.logs import Image
from trainkeel.seeding import derive_seed
from trainkeel.torch import Runtime, evaluating
from trainkeel.vision import ImageSet, image_grid
from trainkeel.vision.commands import pairs_in_rows
from trainkeel.vision.data import Subset

log = logging.getLogger(__name__)
BOUND_SCORES = ("nelbo", "bits_per_dim", "reconstruction", "kl")
POINTS = 1000  # The number of points in a scatter plot of vector latents.


class Monitor:
    """Evaluates a model during training. It always uses the same noise, so scores differ only through the weights."""

    def __init__(
        self,
        config: StageConfig,
        runtime: Runtime,
        examples: ImageSet | LatentSet,
        model: LSGM,
        conditions: Conditions | None = None,
    ) -> None:
        self.config, self.runtime, self.examples, self.model = config, runtime, examples, model
        self.conditions = conditions
        self.names = BOUND_SCORES if isinstance(model.vae, VAE) else ("latent_nll",)

    def evaluate(self) -> dict[str, Any]:
        """Return the held-out scores and, on the main rank, the pictures."""
        config, vae = self.config, self.model.vae
        reader = Reader(Subset(self.examples, config.eval.images), config, self.runtime, self.conditions)
        with evaluating(self.model):
            quick = dataclasses.replace(config.likelihood, tol=config.eval.tol, draws=1)
            try:
                scores = likelihood_scores(self.model, reader, quick)
            except RunError as error:  # The solver failed on some rank, which is no reason to lose the run.
                log.warning("no likelihood at this step: %s", error)
                scores = {}
            values = {f"eval/{name}": scores[name] for name in (*self.names, "nfe") if name in scores}
            if not (config.eval.shown and self.runtime.is_main):
                return values
            if isinstance(vae, VAE) and scores:
                figure = kl_figure(scores["kl_per_group"], scores["kl_per_channel"], vae.modelled_groups)
                values["kl/per group"] = Image(figure)
            return values | self._reconstructions() | self._samples()

    def _reconstructions(self) -> dict[str, Image]:
        vae = self.model.vae
        if vae is None:
            return {}
        shown = Subset(self.examples, 2 * self.config.eval.shown)
        images = torch.from_numpy(shown.load_batch(np.arange(len(shown)))["images"]).to(self.runtime.device)
        thresholds = fixed_thresholds(shown.indices.tolist(), vae.shape).to(images) if vae.pixels.binarise else None
        pairs = torch.stack([images, self.model.reconstruct(images, thresholds)], 1).cpu().numpy()
        columns = min(self.config.eval.shown, len(pairs))
        return {"reconstructions": Image(image_grid(pairs_in_rows(pairs, columns), columns))}

    def _samples(self) -> dict[str, Image]:
        """Return a grid of sampled images or, without a decoder, a plot of sampled and held-out latents."""
        columns = self.config.eval.shown
        generator = torch.Generator().manual_seed(derive_seed(self.config.run.seed, "shown"))
        real = Subset(self.examples, POINTS if len(self.examples.shape) == 1 else 4 * columns)
        count = len(real) if self.model.vae is None else 4 * columns
        conditions = sample_conditions(self.model, self.conditions, count)
        given = None if conditions is None else torch.from_numpy(conditions)
        try:
            samples = self.model.sample(count, self.config.sampling, generator, conditions=given).cpu().numpy()
        except SolverError as error:
            log.warning("no samples at this step: %s", error)
            return {}
        if self.model.vae is not None:
            return {"samples": Image(image_grid(samples, columns))}
        latents = real.load_batch(np.arange(count))["latents"]
        return {"samples": Image(scatter_figure(latents.reshape(count, -1), samples.reshape(count, -1)))}
