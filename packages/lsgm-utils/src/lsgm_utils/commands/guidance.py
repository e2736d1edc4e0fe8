"""The guidance that `sample` and `eval` are asked for, and the weaker prior that autoguidance needs."""

import dataclasses
import logging
import math

import torch

from lsgm_utils.config import PriorTrainConfig, check_guidance
from lsgm_utils.models.lsgm import LSGM
from lsgm_utils.models.prior import ScorePrior
from lsgm_utils.stored import Stored
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.torch import fingerprint

log = logging.getLogger(__name__)
SCALE_TOLERANCE = 0.1  # Two runs measure the latents' scale on other draws, so it may differ by this many deviations.


def apply_guidance(stored: Stored, model: LSGM, guidance: float | None, guide: PathLike | None) -> ScorePrior | None:
    """Put the scale `guidance` into the model's sampling settings, and return the prior of `guide`, if one is named."""
    if guidance is None and guide is None and model.sampling.guidance == 1:
        return None
    if model.prior is None:
        raise UserError("guidance has no effect on a VAE alone: it is for the score-based prior of train-prior")
    assert isinstance(stored.config, PriorTrainConfig)
    if guidance is not None:
        if not 0 <= guidance < math.inf:
            raise UserError(f"--guidance must be at least 0, got {guidance}")
        model.sampling = dataclasses.replace(model.sampling, guidance=guidance)
    if guide is None:
        check_guidance(stored.config, model.sampling.guidance)
        return None
    if model.sampling.guidance == 1:
        raise UserError("--guide has no effect at a guidance of 1; also give a scale, such as --guidance 1.5")
    other = Stored(guide, allow_code=stored.allow_code)
    with torch.random.fork_rng(devices=[]):
        weak = other.prior(None)
    if weak is None:
        raise UserError(f"--guide {guide} is a VAE alone; name a run of train-prior")
    weak.to(model.prior.mean.device)
    _require_same_task(model.prior, weak, guide)
    _require_same_autoencoder(stored, other, guide)
    return weak


def _require_same_task(prior: ScorePrior, weak: ScorePrior, guide: PathLike) -> None:
    """Refuse a guide whose predictions cannot be compared with the prior's. An unconditional guide suits any prior."""
    if weak.shape != prior.shape:
        raise UserError(f"--guide {guide} models latents of the shape {list(weak.shape)}, not {list(prior.shape)}")
    if weak.sde != prior.sde:
        raise UserError(f"--guide {guide} was trained with other sde keys")
    if weak.embedding is not None and (weak.classes, weak.vector_size) != (prior.classes, prior.vector_size):
        raise UserError(f"--guide {guide} was trained with other conditions")
    shift = torch.maximum((weak.mean - prior.mean).abs(), (weak.std - prior.std).abs()) / prior.std
    if shift.max() > SCALE_TOLERANCE:
        raise UserError(f"--guide {guide} was trained on latents of another mean or scale; train it on the same data")


def _require_same_autoencoder(stored: Stored, other: Stored, guide: PathLike) -> None:
    """Refuse a guide for the latents of another autoencoder, and warn if joint training has moved the two apart."""
    if "vae" not in stored.info or "vae" not in other.info:
        return
    if fingerprint(stored.read("vae")) == fingerprint(other.read("vae")):
        return
    advice = f"train a guide with --from {stored.path} objective.vae=frozen"
    if stored.info.get("origin") != other.info.get("origin"):
        raise UserError(f"--guide {guide} was trained with another VAE; {advice}")
    log.warning("the VAE of %s began as this model's, but they have trained apart; for the same one, %s", guide, advice)
