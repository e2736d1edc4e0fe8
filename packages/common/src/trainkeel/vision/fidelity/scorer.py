"""One feature network, loaded once, for many comparisons."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from trainkeel.errors import RunError, UserError
from trainkeel.io.atomic import PathLike
from trainkeel.torch import Runtime
from trainkeel.vision.fidelity import comparison
from trainkeel.vision.fidelity.extraction import extract
from trainkeel.vision.fidelity.feature_networks import FeatureNetwork, to_uint8
from trainkeel.vision.fidelity.inputs import Size, Source, open_source, require_pictures
from trainkeel.vision.fidelity.statistics import FeatureStatistics

log = logging.getLogger(__name__)


class Scorer:
    """Every rank must call `of_source` and `of_batches`, and gets the same side. The other methods are local.

    Args:
        features, feature_weights: The network, and a file of its weights.
        batch_size: The most images that go through the network at once, on each rank.
    """

    def __init__(
        self, features: str | nn.Module, runtime: Runtime, feature_weights: PathLike | None = None, batch_size: int = 64
    ) -> None:
        if batch_size < 1:
            raise UserError(f"batch_size={batch_size}: must be at least 1")
        self.runtime, self.batch_size = runtime, batch_size
        self.network = FeatureNetwork(features, runtime.device, feature_weights)

    def of_source(self, source: object, image_size: int | Size | None = None) -> FeatureStatistics:
        """Images or cached statistics, centre-cropped to a side or (height, width). An `ImageSet` keeps its size."""
        opened = source if isinstance(source, Source) else open_source(source, self.network.name, image_size)
        if (stored := opened.statistics) is not None:
            stored.require_network(self.network.name, self.network.fingerprint)
        if opened.batches is None:
            return cached_statistics(opened)
        batches = opened.batches(self.batch_size, self.runtime)
        side = extract(self.network, opened.name, batches, self.runtime, opened.count)
        if stored is None:
            return side
        # ADM's references hold the moments of a whole data set, and some of its images for precision and recall.
        return replace(side, mean=stored.mean, covariance=stored.covariance, count=stored.count)

    def of_batches(self, name: str, batches: Iterable[Tensor]) -> FeatureStatistics:
        """This rank's float images [B, 1 or 3, H, W] in [-1, 1], if any, rounded to 8 bits as saved samples are."""
        return extract(self.network, name, self._pixels(name, batches), self.runtime)

    def compare(self, samples: FeatureStatistics, reference: FeatureStatistics) -> dict[str, Any]:
        """All scores, with the names and counts of both sides."""
        return comparison.compare(samples, reference, self.runtime.device)

    def distance(self, samples: FeatureStatistics, reference: FeatureStatistics) -> float:
        """FID alone, without the quadratic cost of precision and recall."""
        return comparison.distance(samples, reference)

    def _pixels(self, name: str, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        for images in batches:
            if images.ndim != 4 or not images.is_floating_point():
                raise UserError(f"{name}: expected float images [B, C, H, W], got {images.dtype} {list(images.shape)}")
            require_pictures(name, images.shape[1])
            if not images.isfinite().all():  # Rounding would turn them into valid pixels.
                raise RunError(f"{name}: some images hold NaN or infinity, so they have no FID")
            if len(images):
                yield from to_uint8(images.detach()).split(self.batch_size)


def cached_statistics(source: Source) -> FeatureStatistics:
    """The cached statistics of a source, which need no network."""
    assert source.statistics is not None
    side = replace(source.statistics, image_size=source.size)
    if side.count is not None and side.count <= len(side.mean):
        sizes = side.name, len(side.mean), side.count
        log.warning("%s: the covariance of %d features from only %d images is singular; FID is biased upwards", *sizes)
    return side
