"""Score the feature statistics of samples against those of a reference."""

import logging
from typing import Any

import torch

from trainkeel.errors import UserError
from trainkeel.vision.fidelity.scores import NEIGHBOURS, precision_recall
from trainkeel.vision.fidelity.statistics import FeatureStatistics
from trainkeel.vision.metrics.frechet import frechet_distance

log = logging.getLogger(__name__)


def distance(samples: FeatureStatistics, reference: FeatureStatistics) -> float:
    """Return the FID, after checking that both sets of statistics come from the same network."""
    reference.require_network(samples.network, samples.fingerprint)
    if len(samples.mean) != len(reference.mean):
        raise UserError(f"{samples.name} has {len(samples.mean)} features, but {reference.name} {len(reference.mean)}")
    if samples.image_size and reference.image_size and samples.image_size != reference.image_size:
        sizes = samples.name, *samples.image_size, reference.name, *reference.image_size
        log.warning("the images of %s are %d×%d and those of %s %d×%d, which alone raises the FID", *sizes)
    return frechet_distance(samples.mean, samples.covariance, reference.mean, reference.covariance)


def compare(samples: FeatureStatistics, reference: FeatureStatistics, device: torch.device) -> dict[str, Any]:
    """Return the scores that `Scorer.compare` lists. Precision and recall are computed on `device`."""
    scores: dict[str, Any] = {"fid": distance(samples, reference), **_precision_and_recall(samples, reference, device)}
    if samples.inception_score is not None:
        scores["inception_score"] = samples.inception_score
    return scores | {"features": samples.network, "samples": samples.describe(), "reference": reference.describe()}


def _precision_and_recall(
    samples: FeatureStatistics, reference: FeatureStatistics, device: torch.device
) -> dict[str, Any]:
    """Return precision and recall, or None for both and the reason why they were skipped."""
    if samples.features is None or reference.features is None:
        without_features = samples if samples.features is None else reference
        reason = f"{without_features.name} holds statistics only"
    elif (fewest := min(len(samples.features), len(reference.features))) <= NEIGHBOURS:
        reason = f"each side needs at least {NEIGHBOURS + 1} images, and one has {fewest}"
    else:
        precision, recall = precision_recall(samples.features, reference.features, device)
        return {"precision": precision, "recall": recall}
    return {"precision": None, "recall": None, "precision_recall_skipped": reason}
