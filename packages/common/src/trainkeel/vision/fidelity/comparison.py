"""The scores of one side against another."""

import logging
from typing import Any

import torch

from trainkeel.errors import UserError
from trainkeel.vision import frechet_distance
from trainkeel.vision.fidelity.scores import NEIGHBOURS, precision_recall
from trainkeel.vision.fidelity.statistics import FeatureStatistics

log = logging.getLogger(__name__)


def distance(samples: FeatureStatistics, reference: FeatureStatistics) -> float:
    """FID alone."""
    reference.require_network(samples.network, samples.fingerprint)
    if len(samples.mean) != len(reference.mean):
        raise UserError(f"{samples.name} has {len(samples.mean)} features, but {reference.name} {len(reference.mean)}")
    if samples.image_size and reference.image_size and samples.image_size != reference.image_size:
        sizes = samples.name, *samples.image_size, reference.name, *reference.image_size
        log.warning("the images of %s are %d×%d and those of %s %d×%d, which alone raises the FID", *sizes)
    return frechet_distance(samples.mean, samples.covariance, reference.mean, reference.covariance)


def compare(samples: FeatureStatistics, reference: FeatureStatistics, device: torch.device) -> dict[str, Any]:
    scores: dict[str, Any] = {"fid": distance(samples, reference), **_coverage(samples, reference, device)}
    if samples.inception_score is not None:
        scores["inception_score"] = samples.inception_score
    return scores | {"features": samples.network, "samples": samples.describe(), "reference": reference.describe()}


def _coverage(samples: FeatureStatistics, reference: FeatureStatistics, device: torch.device) -> dict[str, Any]:
    if samples.features is None or reference.features is None:
        reason = f"{(samples if samples.features is None else reference).name} holds statistics only"
    elif (fewest := min(len(samples.features), len(reference.features))) <= NEIGHBOURS:
        reason = f"each side needs at least {NEIGHBOURS + 1} images, and one has {fewest}"
    else:
        precision, recall = precision_recall(samples.features, reference.features, device)
        return {"precision": precision, "recall": recall}
    return {"precision": None, "recall": None, "precision_recall_skipped": reason}
