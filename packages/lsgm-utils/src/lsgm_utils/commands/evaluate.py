"""The `eval` command, which scores a trained model on its test data."""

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
from lsgm_utils.diffusion.trace import require_traceable
from lsgm_utils.evaluation.likelihood import likelihood_scores
from lsgm_utils.evaluation.reader import Reader
from lsgm_utils.models.building import Networks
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
LATENT_FEATURES = 3072  # Larger latents are pooled to this many values before their covariance is taken.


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
        path: A run folder, a checkpoint or an export.
        data: An array or a dataset in place of `data.source`. For a prior on an array, these are the latents to score.
        split: "test" for the source's own test set, or its held-out examples if it has none; or "validation".
        overrides: Changes to the `data.`, `eval.`, `likelihood.`, `sampling.` and `latents.` keys, or to `run.seed`.
        checkpoint: "best", "last" or a step.
        weights: "ema", "raw", or "auto" for the EMA weights where there are any.
        allow_code: Whether to import a `module:factory` that the stored config names.
        networks: Your own networks, as for `train` and `train_prior`, to load the weights into.

    Returns:
        The scores by name, such as `nelbo` (or `latent_nll` without a VAE) and `frechet_distance`.

    Raises:
        UserError: If the model or the data cannot be opened, or an override would have no effect.
        SolverError: If the ODE cannot be solved.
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
        samples = _score_latents(model, config, runtime, train, test) if config.eval.samples else {}
    else:
        opened = stored.open_splits(data)
        test = require_shape(getattr(opened, split), model.vae)
        fitted = stored.images_to_fit(opened, test) if config.eval.samples else None
        samples = _score_images(model, config, runtime, fitted, test) if config.eval.samples else {}
    reader = Reader(Subset(test, config.eval.test_images), config, runtime)
    results = {"step": stored.checkpoint.step, "weights": stored.weights_used, "data": test.name, "images": len(reader)}
    results |= likelihood_scores(model, reader, config.likelihood, "likelihood")
    results.pop("kl_per_channel", None)
    return results | samples


def _latents(stored: Stored, data: object | None) -> tuple[LatentSet | None, LatentSet]:
    """Return the training latents, or None if they are not at hand, and the latents to score."""
    config = stored.config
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
    require_latent_shape(whole, tuple(stored.info["prior"]["shape"]))
    return (_training_latents(stored) if config.eval.samples else None), whole


def _training_latents(stored: Stored) -> LatentSet | None:
    """Return the latents that the prior was trained on, or None if they have changed or cannot be opened."""
    config = stored.trained
    assert isinstance(config, PriorTrainConfig)
    fraction = 0 if config.latents.eval_source else config.data.eval_fraction
    try:
        train, _ = split_latents(config.latents.source, None, fraction)
    except UserError as error:
        log.info("the prior's own training latents cannot be opened: %s", error)
        return None
    return train if train.fingerprint == stored.checkpoint.about.get("identity", {}).get("latents.source") else None


def _sampling_settings(model: LSGM, config: StageConfig) -> dict[str, Any]:
    """Report how the samples were drawn. A VAE alone uses no solver."""
    settings = dataclasses.asdict(config.sampling)
    used = settings if model.prior else {key: settings[key] for key in ("temperature", "batch_statistics")}
    return {"samples": config.eval.samples, "sampling": used}


def _score_latents(
    model: LSGM, config: StageConfig, runtime: Runtime, train: LatentSet | None, test: LatentSet
) -> dict[str, Any]:
    """Compare sampled latents with `test`, on the principal components of `train` or, without it, of `test`."""

    def features(batches: Iterator[Tensor], rows: int, title: str | None = None) -> np.ndarray:
        flat = (z.flatten(1).cpu() for z in batches)
        pooled = (F.adaptive_avg_pool1d(z, min(z.shape[1], LATENT_FEATURES)) for z in flat)
        return np.concatenate(list(in_turns(pooled, rows, runtime, title)))

    subsets = [Subset(latents, config.eval.fit_images) for latents in (train or test, test)]
    fitted, real = (features((z for z, _, _ in Reader(x, config, runtime).batches(None)), len(x)) for x in subsets)
    drawn = draw_samples(model, config.eval.samples, config.run.seed, config.eval.batch_size, runtime)
    fake = features(drawn, config.eval.samples, "sampling")
    basis = "the scored latents" if train is None else "the latents"
    return _sampling_settings(model, config) | runtime.on_main(lambda: principal_distance(fitted, real, fake, basis))


def _score_images(
    model: LSGM, config: StageConfig, runtime: Runtime, train: ImageSet | None, test: ImageSet
) -> dict[str, Any]:
    """Compare sampled images with `test`, by the Fréchet distance of pixels and, with `eval.features`, the FID."""
    drawn = draw_samples(model, config.eval.samples, config.run.seed, config.eval.batch_size, runtime)
    workers = workers_for(train or test, config.data.workers)
    scores = score_samples(drawn, train, test, config.eval, runtime, workers, open_scorer(config.eval, runtime))
    return _sampling_settings(model, config) | scores
