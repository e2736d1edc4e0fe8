"""Sum up all ranks' batches of pixels as one `FeatureStatistics`. Images are never kept or sent between ranks."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from trainkeel.errors import UserError
from trainkeel.logs.progress import Progress
from trainkeel.ranks import Ranks
from trainkeel.vision.fidelity.feature_networks import FeatureNetwork
from trainkeel.vision.fidelity.inputs import require_two
from trainkeel.vision.fidelity.scores import inception_score
from trainkeel.vision.fidelity.statistics import FeatureStatistics
from trainkeel.vision.metrics.frechet import Moments

MAX_KEPT = 100_000  # Precision, recall and the Inception Score use every k-th image of a larger source.
MOMENT_ROWS = 1024  # An update rewrites the whole covariance, so small batches are collected first.


@dataclass
class _RankFeatures:
    """The features of one rank's images. The lists have an entry for each batch."""

    moments: Moments = field(default_factory=Moments)
    features: list[np.ndarray] = field(default_factory=list)
    logits: list[np.ndarray] = field(default_factory=list)
    size: tuple[int, int] | None = None


def extract(
    network: FeatureNetwork, name: str, batches: Iterable[Tensor], ranks: Ranks, total: int = 0
) -> FeatureStatistics:
    """Return the statistics of all ranks' `batches`, uint8 [B, C, H, W]. `total` counts all images, or is 0."""
    shares = ranks.on_all(lambda: _extract_on_rank(network, name, batches, ranks, total))
    moments = Moments()
    for share in shares:
        moments.merge(share.moments)
    require_two(name, moments.count)
    logits = _interleave([share.logits for share in shares])
    return FeatureStatistics(
        name,
        network.name,
        moments.mean,
        moments.covariance,
        moments.count,
        _interleave([share.features for share in shares]),
        network.fingerprint,
        image_size=next(share.size for share in shares if share.size),
        inception_score=None if logits is None else inception_score(logits),
    )


def _extract_on_rank(
    network: FeatureNetwork, name: str, batches: Iterable[Tensor], ranks: Ranks, total: int
) -> _RankFeatures:
    share = _RankFeatures()
    seen = 0
    stride = max(1, math.ceil(total / MAX_KEPT))
    waiting: list[np.ndarray] = []
    with Progress(name, total, unit="images", show=ranks.is_main and total > 0) as progress:
        for pixels in batches:
            features, logits = network(pixels)
            if not all(x.isfinite().all() for x in (features, logits) if x is not None):
                raise UserError(f"{name}: the network {network.name} gives NaN or infinity for some of the images")
            kept = slice(-seen % stride, None, stride)
            share.features.append(features[kept].numpy().copy())
            if logits is not None:
                share.logits.append(logits[kept].numpy().copy())
            waiting.append(features.numpy().copy())
            share.size = (pixels.shape[2], pixels.shape[3])
            seen += len(pixels)
            if seen - share.moments.count >= MOMENT_ROWS:
                share.moments.update(np.concatenate(waiting))
                waiting = []
            progress.update(min(total, seen * ranks.size))
    if waiting:
        share.moments.update(np.concatenate(waiting))
    return share


def _interleave(by_rank: list[list[np.ndarray]]) -> np.ndarray | None:
    """Join the ranks' batches in the order that one process would have, on which the Inception Score depends."""
    parts = [part for turn in itertools.zip_longest(*by_rank) for part in turn if part is not None]
    return np.concatenate(parts) if parts else None
