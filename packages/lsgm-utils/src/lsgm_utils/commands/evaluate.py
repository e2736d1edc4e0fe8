"""`eval`: the scores of a trained model on its test data."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from lsgm_utils.commands.sample import draw_samples
from lsgm_utils.config import PriorTrainConfig, StageConfig, refuse_idle_keys
from lsgm_utils.data.latents import LatentSet, open_latents, require_latent_shape, split_latents
from lsgm_utils.diffusion.ode import require_traceable
from lsgm_utils.evaluation.likelihood import likelihood_scores
from lsgm_utils.models.building import Networks
from lsgm_utils.models.encoding import Reader
from lsgm_utils.models.lsgm import LSGM
from lsgm_utils.stored import Stored, require_shape
from trainkeel.commands import Weights
from trainkeel.config import Overrides, refuse_idle
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.torch import Runtime, in_turns
from trainkeel.vision import ImageSet
from trainkeel.vision.commands import check_scored_split, open_scorer, score_samples
from trainkeel.vision.data import Subset, workers_for
from trainkeel.vision.metrics import principal_distance

log = logging.getLogger(__name__)
EVAL_KEYS = ("data.", "eval.", "likelihood.", "sampling.", "latents.", "run.seed")
LATENT_FEATURES = 3072  # Larger latents are pooled down to so many numbers before their covariance is taken.


def evaluate(
    path: PathLike,
    *,
    data: object | None = None,
    split: str = "test",
    overrides: Overrides = (),
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    allow_code: bool = False,
    networks: Networks = None,
) -> dict[str, Any]:
    """Score a model's likelihood and its samples.

    Args:
        data: Replaces `data.source`, as in `train`; for a prior on an array, the latents to score.
        split: test (the source's own test set, else the held-out examples), or validation.
    """
    check_scored_split(split)
    stored = Stored(path, checkpoint, weights, overrides, EVAL_KEYS, allow_code)
    stored.refuse_unnamed_code(["eval.features", "eval.sample_reference"])
    config, runtime = stored.config, stored.runtime()
    advice = "after training; here, set eval.test_images or likelihood.tol"
    refuse_idle(stored.changed, ["eval.images", "eval.tol", "eval.shown"], advice)
    refuse_idle_keys(stored.changed, config)
    stored.refuse_fid_keys_without(config.eval.features)
    if "prior" in stored.info:
        require_traceable(config.likelihood.trace, math.prod(stored.info["prior"]["shape"]), "likelihood.trace")
        if config.likelihood.solver != "dopri5":
            log.warning("fixed steps bias the likelihood, and no standard error covers that; compare with dopri5")
    model = stored.model(networks).to(runtime.device)
    test: ImageSet | LatentSet
    if model.vae is None:
        train, test = _latents(stored, data)
        workers, samples = 0, _latent_samples(model, config, runtime, train, test)
    else:
        opened = stored.open_splits(data)
        test = require_shape(getattr(opened, split), model.vae)
        fitted = stored.images_to_fit(opened, test) if config.eval.samples else None
        workers, samples = workers_for(test, config.data.workers), _image_samples(model, config, runtime, fitted, test)
    reader = Reader(Subset(test, config.eval.test_images), runtime, config.eval.batch_size, workers, config.run.seed)
    results = {"step": stored.checkpoint.step, "weights": stored.weights_used, "data": test.name, "images": len(reader)}
    results |= likelihood_scores(model, reader, config.likelihood, "likelihood")
    results.pop("kl_per_channel", None)
    return results | samples


def _latents(stored: Stored, data: object | None) -> tuple[LatentSet | None, LatentSet]:
    """Return the training latents, if they are at hand, and those to score."""
    config, shape = stored.config, tuple(stored.info["prior"]["shape"])
    assert isinstance(config, PriorTrainConfig)
    for_images = ["data.source", "data.eval_source", "eval.features", "eval.sample_reference"]
    refuse_idle(stored.changed, for_images, "on a prior trained on an array; name other latents as latents.eval_source")
    if data is None and not stored.changed & {"latents.source", "latents.eval_source"}:
        train, test = split_latents(config.latents.source, config.latents.eval_source, config.data.eval_fraction)
        trained_on = stored.checkpoint.about.get("identity", {}).get("latents.source", train.fingerprint)
        if config.latents.eval_source is None and train.fingerprint != trained_on:
            advice = "so its held-out rows are unknown; to score all of it, name it as latents.eval_source"
            raise UserError(f"{train.name} has changed since training, {advice}")
        return train, test
    key = "eval_source" if "latents.eval_source" in stored.changed else "source"
    whole = open_latents(getattr(config.latents, key) if data is None else data, f"latents.{key}")
    return _training_latents(stored) if config.eval.samples else None, require_latent_shape(whole, shape)


def _training_latents(stored: Stored) -> LatentSet | None:
    config = stored.trained
    assert isinstance(config, PriorTrainConfig)
    fraction = 0 if config.latents.eval_source else config.data.eval_fraction
    try:
        train, _ = split_latents(config.latents.source, None, fraction)
    except UserError as error:
        log.info("the prior's own training latents cannot be opened: %s", error)
        return None
    return train if train.fingerprint == stored.checkpoint.about.get("identity", {}).get("latents.source") else None


def _about_samples(model: LSGM, config: StageConfig) -> dict[str, Any]:
    settings = dataclasses.asdict(config.sampling)
    used = settings if model.prior else {key: settings[key] for key in ("temperature", "batch_statistics")}
    return {"samples": config.eval.samples, "sampling": used}


def _latent_samples(
    model: LSGM, config: StageConfig, runtime: Runtime, fitted: LatentSet | None, scored: LatentSet
) -> dict[str, Any]:
    if not (count := config.eval.samples):
        return {}

    def features(batches: Iterator[Tensor], rows: int, title: str | None = None) -> np.ndarray:
        flat = (z.flatten(1).cpu() for z in batches)
        pooled = (F.adaptive_avg_pool1d(z, min(z.shape[1], LATENT_FEATURES)) for z in flat)
        return np.concatenate(list(in_turns(pooled, rows, runtime, title)))

    real, of = ((scored, scored), "the scored latents") if fitted is None else ((fitted, scored), "the latents")
    readers = [Reader(Subset(latents, config.eval.fit_images), runtime, config.eval.batch_size) for latents in real]
    train, test = (features((z for z, _, _ in reader.batches(None)), len(reader)) for reader in readers)
    fake = features(draw_samples(model, count, config.run.seed, config.eval.batch_size, runtime), count, "sampling")
    return _about_samples(model, config) | runtime.on_main(lambda: principal_distance(train, test, fake, of))


def _image_samples(
    model: LSGM, config: StageConfig, runtime: Runtime, train: ImageSet | None, test: ImageSet
) -> dict[str, Any]:
    settings = config.eval
    if not settings.samples:
        return {}
    drawn = draw_samples(model, settings.samples, config.run.seed, settings.batch_size, runtime)
    workers = workers_for(train or test, config.data.workers)
    scores = score_samples(drawn, train, test, settings, runtime, workers, open_scorer(settings, runtime))
    return _about_samples(model, config) | scores
