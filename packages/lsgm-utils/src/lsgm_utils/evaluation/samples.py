"""Scores of sampled images or latents against real ones."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from lsgm_utils.config import StageConfig
from lsgm_utils.data.conditions import Conditions, image_labels
from lsgm_utils.data.latents import LatentSet
from lsgm_utils.evaluation.reader import Reader
from lsgm_utils.models.lsgm import LSGM
from trainkeel.torch import Runtime, in_turns
from trainkeel.vision import ImageSet
from trainkeel.vision.commands import LabelledPixels, class_scores, open_scorer, score_samples
from trainkeel.vision.data import Subset, workers_for
from trainkeel.vision.metrics import principal_distance

LATENT_FEATURES = 3072  # Larger latents are pooled to this many values before their covariance is taken.


def sample_conditions(model: LSGM, real: Conditions | None, count: int) -> np.ndarray | None:
    """Return the conditions of `count` samples: all classes in turn, or evenly spaced vectors of `real` examples."""
    if model.prior is not None and model.prior.classes:
        return np.arange(count) % len(model.prior.classes)
    return None if real is None else real.take(np.arange(count) * len(real) // count)


def score_latents(
    drawn: Iterator[Tensor],
    labels: np.ndarray | None,
    config: StageConfig,
    runtime: Runtime,
    latents: tuple[LatentSet | None, LatentSet],
    known: tuple[Conditions | None, Conditions | None],
) -> dict[str, Any]:
    """Compare `drawn` latents with real ones, and score their classes if they were drawn with `labels`.

    `latents` are the training and the test set, and `known` are their labels. The principal components and the
    classifier are fitted on the training set or, without it, on the test set.
    """

    def features(batches: Iterator[Tensor], rows: int, title: str | None = None) -> np.ndarray:
        flat = (z.flatten(1).cpu() for z in batches)
        pooled = (F.adaptive_avg_pool1d(z, min(z.shape[1], LATENT_FEATURES)) for z in flat)
        return np.concatenate(list(in_turns(pooled, rows, runtime, title)))

    def read(examples: LatentSet, conditions: Conditions | None) -> LabelledPixels:
        subset = Subset(examples, config.eval.fit_images)
        rows = features((z for z, _, _ in Reader(subset, config, runtime).batches(None)), len(subset))
        return LabelledPixels(rows, None if conditions is None else conditions.take(subset.indices))

    train, test = latents
    fitted, real = read(train or test, known[0]), read(test, known[1])
    fake = features(drawn, config.eval.samples, "sampling")

    def scores() -> dict[str, Any]:
        basis = "the scored latents" if train is None else "the latents"
        found = principal_distance(fitted.pixels, real.pixels, fake, basis)
        if labels is not None and found["frechet_distance"] is not None:
            found |= class_scores(None if fitted.labels is None else fitted, real, fake, labels)
        return found

    return runtime.on_main(scores)


def score_images(
    drawn: Iterator[Tensor],
    labels: np.ndarray | None,
    model: LSGM,
    config: StageConfig,
    runtime: Runtime,
    train: ImageSet | None,
    test: ImageSet,
) -> dict[str, Any]:
    """Compare `drawn` images with `test`, and score their classes if they were drawn with `labels`."""
    by_class = None
    if labels is not None and model.prior is not None:
        by_class = partial(class_scores, labels=labels)
        for images in filter(None, (train, test)):  # The classifier must number the classes as the prior does.
            if own := image_labels(images):
                images.labels = own.fitted_to(model.prior.classes, 0).take(np.arange(len(own)))
                images.classes = model.prior.classes
    workers, scorer = workers_for(train or test, config.data.workers), open_scorer(config.eval, runtime)
    return score_samples(drawn, train, test, config.eval, runtime, workers, scorer, by_class)
