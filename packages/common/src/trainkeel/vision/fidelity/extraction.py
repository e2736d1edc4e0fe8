"""From each rank's batches of pixels to one `FeatureStatistics`. Images are never kept or sent between ranks."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from trainkeel.errors import UserError
from trainkeel.logs.progress import Progress
from trainkeel.ranks import Ranks
from trainkeel.vision import Moments
from trainkeel.vision.fidelity.feature_networks import FeatureNetwork
from trainkeel.vision.fidelity.inputs import require_two
from trainkeel.vision.fidelity.scores import inception_score
from trainkeel.vision.fidelity.statistics import FeatureStatistics

MAX_KEPT = 100_000  # Of a larger source, precision, recall and IS use every k-th image.
MOMENT_ROWS = 1024  # An update rewrites the whole covariance, so small batches wait for each other.


@dataclass
class _Share:
    """What one rank has seen; the lists have an entry for each batch."""

    moments: Moments = field(default_factory=Moments)
    features: list[np.ndarray] = field(default_factory=list)
    logits: list[np.ndarray] = field(default_factory=list)
    size: tuple[int, int] | None = None


def extract(
    network: FeatureNetwork, name: str, batches: Iterable[Tensor], ranks: Ranks, total: int = 0
) -> FeatureStatistics:
    """The same result on every rank, from its own uint8 [B, C, H, W]. `total` is the count over all, if known."""
    shares = ranks.on_all(lambda: _share(network, name, batches, ranks, total))
    moments = Moments()
    for share in shares:
        moments.merge(share.moments)
    require_two(name, moments.count)
    logits = _in_turns([share.logits for share in shares])
    return FeatureStatistics(
        name,
        network.name,
        moments.mean,
        moments.covariance,
        moments.count,
        _in_turns([share.features for share in shares]),
        network.fingerprint,
        image_size=next(share.size for share in shares if share.size),
        inception_score=None if logits is None else inception_score(logits),
    )


def _share(network: FeatureNetwork, name: str, batches: Iterable[Tensor], ranks: Ranks, total: int) -> _Share:
    share, seen, stride = _Share(), 0, max(1, -(-total // MAX_KEPT))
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
            share.size, seen = (pixels.shape[2], pixels.shape[3]), seen + len(pixels)
            if seen - share.moments.count >= MOMENT_ROWS:
                share.moments.update(np.concatenate(waiting))
                waiting = []
            progress.update(min(total, seen * ranks.size))
    if waiting:
        share.moments.update(np.concatenate(waiting))
    return share


def _in_turns(by_rank: list[list[np.ndarray]]) -> np.ndarray | None:
    """Ranks take batches in turn, so this is the order of one process, on which the splits of IS depend."""
    parts = [part for turn in itertools.zip_longest(*by_rank) for part in turn if part is not None]
    return np.concatenate(parts) if parts else None
