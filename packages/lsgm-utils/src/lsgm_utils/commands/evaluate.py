"""The `eval` command, which scores a trained model on its test data."""

import dataclasses
import logging
import math
from typing import Any

from lsgm_utils.commands.guidance import apply_guidance
from lsgm_utils.commands.sample import draw_samples
from lsgm_utils.config import PriorTrainConfig, StageConfig, refuse_idle_keys
from lsgm_utils.data.conditions import Conditions, image_labels, open_conditions
from lsgm_utils.data.latents import LatentSet, open_latents, require_latent_shape, split_latents
from lsgm_utils.diffusion.trace import require_traceable
from lsgm_utils.evaluation.likelihood import likelihood_scores
from lsgm_utils.evaluation.reader import Reader
from lsgm_utils.evaluation.samples import sample_conditions, score_images, score_latents
from lsgm_utils.models.building import Networks
from lsgm_utils.models.lsgm import LSGM
from lsgm_utils.stored import Stored, require_shape
from trainkeel.commands import Weights
from trainkeel.config import Overrides, refuse_idle
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.notebook import as_table
from trainkeel.scopes import restores_settings
from trainkeel.vision import ImageSet
from trainkeel.vision.commands import check_scored_split
from trainkeel.vision.data import Subset

log = logging.getLogger(__name__)
EVAL_KEYS = ("data.", "eval.", "likelihood.", "sampling.", "latents.", "conditions.", "run.seed")
DATA_KEYS = {"data.source", "data.eval_source", "latents.source", "latents.eval_source"}


@restores_settings
def evaluate(
    path: PathLike,
    *,
    data: object | None = None,
    conditions: object | None = None,
    split: str = "test",
    guidance: float | None = None,
    guide: PathLike | None = None,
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
        conditions: An array with a row for each example of the scored source, in place of the `conditions.` keys.
        split: "test" for the source's own test set, or its held-out examples if it has none; or "validation".
        guidance: Replaces `sampling.guidance`. It changes the samples' scores, and not the likelihood.
        guide: The run, checkpoint or export of a weaker prior on the same latents, for autoguidance.
        overrides: Changes to the `data.`, `eval.`, `likelihood.`, `sampling.`, `latents.` and `conditions.` keys, or to
            `run.seed`.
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
    if not config.eval.samples and (guidance is not None or guide is not None):
        raise UserError("--guidance and --guide have no effect with eval.samples=0")
    weak = apply_guidance(stored, model, guidance, guide)
    train: ImageSet | LatentSet | None
    test: ImageSet | LatentSet
    if model.vae is None:
        train, test = _latents(stored, data)
        apart = isinstance(config, PriorTrainConfig) and bool(config.latents.eval_source)
    else:
        opened = stored.open_splits(data)
        test = require_shape(getattr(opened, split), model.vae)
        train = stored.images_to_fit(opened, test) if config.eval.samples else None
        apart = bool(opened.config.eval_source) or test is not opened.validation
    replaced = data is not None or bool(stored.changed & DATA_KEYS)
    real = _scored_conditions(stored, model, test, conditions, apart, replaced)
    samples: dict[str, Any] = {}
    if config.eval.samples:
        asked = sample_conditions(model, real, config.eval.samples)
        drawn = draw_samples(model, config.eval.samples, config.run.seed, config.eval.batch_size, runtime, asked, weak)
        samples = _sampling_settings(model, config, guide)
        labels = asked if model.prior is not None and model.prior.classes else None
        if isinstance(test, LatentSet):
            assert not isinstance(train, ImageSet)
            known = (None, None) if labels is None else (_training_labels(stored, train), real)
            samples |= score_latents(drawn, labels, config, runtime, (train, test), known)
        else:
            assert not isinstance(train, LatentSet)
            samples |= score_images(drawn, labels, model, config, runtime, train, test)
    reader = Reader(Subset(test, config.eval.test_images), config, runtime, real)
    results = {"step": stored.checkpoint.step, "weights": stored.weights_used, "data": test.name, "images": len(reader)}
    if model.prior is not None and model.prior.embedding is not None:
        results["conditioned_on"] = None if real is None else model.prior.config.conditioning
    results |= likelihood_scores(model, reader, config.likelihood, "likelihood")
    results.pop("kl_per_channel", None)
    return as_table(results | samples)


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


def _scored_conditions(
    stored: Stored, model: LSGM, test: ImageSet | LatentSet, given: object, apart: bool, replaced: bool
) -> Conditions | None:
    """Return the conditions of the scored examples, or None if the prior takes none or the images have no labels.

    Args:
        stored: The model's config.
        model: The model.
        test: The scored examples.
        given: The caller's array of conditions, or None.
        apart: Whether the examples have a source of their own, and are not held out of the training source.
        replaced: Whether the caller has named other data, which the stored conditions do not describe.
    """
    prior, config = model.prior, stored.config
    if prior is None or prior.embedding is None or (prior.classes and isinstance(test, ImageSet)):
        if given is not None:
            raise UserError("conditions are only for a prior on vectors, or on an array of latents with classes")
        labels = image_labels(test) if prior is not None and prior.classes and isinstance(test, ImageSet) else None
        return None if prior is None or labels is None else labels.fitted_to(prior.classes, 0)
    assert isinstance(config, PriorTrainConfig)
    key = "eval_source" if apart or replaced else "source"
    if key == "source":
        refuse_idle(stored.changed, ["conditions.eval_source"], f"on {test.name}, which has rows in conditions.source")
    source = getattr(config.conditions, key) if given is None else given
    if source is None or (given is None and replaced and "conditions.eval_source" not in stored.named):
        advice = "" if replaced else ", or score the held-out examples with --split validation"
        raise UserError(f"{test.name} needs conditions of its own; name them as conditions.eval_source{advice}")
    table = open_conditions(source, config.model.conditioning, f"conditions.{key}")
    trained_on = stored.checkpoint.about.get("identity", {}).get("conditions.source", table.fingerprint)
    if (
        given is None
        and key == "source"
        and table.fingerprint != trained_on
        and "conditions.source" not in stored.named
    ):
        raise UserError(f"{table.name} has changed since training; to use it even so, name it as conditions.source")
    return table.fitted_to(prior.classes, prior.vector_size).of(test)


def _training_labels(stored: Stored, train: LatentSet | None) -> Conditions | None:
    """Return the labels of the training latents, or None if either is not at hand or the labels have changed."""
    config = stored.config
    assert isinstance(config, PriorTrainConfig)
    if train is None:
        return None
    try:
        table = open_conditions(config.conditions.source, "class", "conditions.source")
    except UserError as error:
        log.info("the prior's own training labels cannot be opened: %s", error)
        return None
    unchanged = table.fingerprint == stored.checkpoint.about.get("identity", {}).get("conditions.source")
    return table.of(train) if unchanged else None


def _sampling_settings(model: LSGM, config: StageConfig, guide: PathLike | None) -> dict[str, Any]:
    """Report how the samples were drawn. A VAE alone uses no solver, and an unconditional prior has no guidance."""
    settings = dataclasses.asdict(model.sampling)
    if model.prior is None:
        settings = {key: settings[key] for key in ("temperature", "batch_statistics")}
    elif guide is not None:
        settings["guide"] = str(guide)
    elif model.prior.embedding is None:
        del settings["guidance"]
    return {"samples": config.eval.samples, "sampling": settings}
