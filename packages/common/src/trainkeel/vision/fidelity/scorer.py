"""Load one feature network once, and use it for many comparisons."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from trainkeel.errors import RunError, UserError
from trainkeel.io.atomic import PathLike
from trainkeel.torch import Runtime
from trainkeel.vision.data.crops import Size
from trainkeel.vision.fidelity import comparison
from trainkeel.vision.fidelity.extraction import extract
from trainkeel.vision.fidelity.feature_networks import FeatureNetwork, to_uint8
from trainkeel.vision.fidelity.inputs import Source, open_source, require_pictures
from trainkeel.vision.fidelity.statistics import FeatureStatistics

log = logging.getLogger(__name__)


class Scorer:
    """Computes FID, precision, recall and the Inception Score with one feature network.

    Every rank must call `of_source` and `of_batches`, and gets the same result. One rank may call the others alone.

    Args:
        features: inception, inception-pytorch-fid, timm/NAME, a hub id or folder for transformers, or your own network.
            That is a module or a `module:factory` that maps float [B, 3, H, W] in [-1, 1] to features [B, D] or to
            (features, logits).
        runtime: The device, and the ranks that share the work.
        feature_weights: A file with the network's state dict, in place of a download.
        batch_size: The most images that go through the network at once, on each rank.

    Raises:
        UserError: The network cannot be loaded, or `batch_size` is below 1.

    Example:
        >>> import torch
        >>> from trainkeel import RunConfig
        >>> scorer = Scorer(nn.AdaptiveAvgPool2d(1), Runtime(RunConfig(device="cpu")))
        >>> black = scorer.of_batches("black", [-torch.ones(8, 3, 4, 4)])
        >>> white = scorer.of_batches("white", [torch.ones(8, 3, 4, 4)])
        >>> scorer.distance(black, white)
        12.0
    """

    def __init__(
        self, features: str | nn.Module, runtime: Runtime, feature_weights: PathLike | None = None, batch_size: int = 64
    ) -> None:
        if batch_size < 1:
            raise UserError(f"batch_size={batch_size}: must be at least 1")
        self.runtime, self.batch_size = runtime, batch_size
        self.network = FeatureNetwork(features, runtime.device, feature_weights)

    def of_source(self, source: object, image_size: int | Size | None = None) -> FeatureStatistics:
        """Compute the feature statistics of a source, or read those that it has cached.

        Args:
            source: An `ImageSet`, anything that `open_images` takes, or an .npz file of samples or of statistics.
            image_size: A side or (height, width) to centre-crop the images to. An `ImageSet` keeps its own size.

        Returns:
            The statistics, for `compare` or `distance`.

        Raises:
            UserError: The source cannot be read, has fewer than 2 images, or holds another network's statistics.
        """
        opened = source if isinstance(source, Source) else open_source(source, self.network.name, image_size)
        stored = opened.statistics
        if stored is not None:
            stored.require_network(self.network.name, self.network.fingerprint)
        if opened.batches is None:
            return cached_statistics(opened)
        batches = opened.batches(self.batch_size, self.runtime)
        statistics = extract(self.network, opened.name, batches, self.runtime, opened.count)
        if stored is None:
            return statistics
        # ADM's references hold the moments of a whole data set, and some of its images for precision and recall.
        return replace(statistics, mean=stored.mean, covariance=stored.covariance, count=stored.count)

    def of_batches(self, name: str, batches: Iterable[Tensor]) -> FeatureStatistics:
        """Compute the feature statistics of a model's images, after rounding them to 8 bits as saving would.

        Args:
            name: What results and messages call the images.
            batches: This rank's float images [B, 1 or 3, H, W] in [-1, 1]. A rank may have none.

        Returns:
            The statistics of all ranks' images, for `compare` or `distance`.

        Raises:
            UserError: A batch has another shape or type, or there are fewer than 2 images.
            RunError: An image holds NaN or infinity.
        """
        return extract(self.network, name, self._pixels(name, batches), self.runtime)

    def compare(self, samples: FeatureStatistics, reference: FeatureStatistics) -> dict[str, Any]:
        """Compute all scores of the samples against the reference.

        Args:
            samples: The statistics of the generated images.
            reference: The statistics of the real images.

        Returns:
            `fid`, `precision`, `recall`, `inception_score` if the network has logits, the network's name as `features`,
            and descriptions of the `samples` and the `reference`. If precision and recall cannot be computed, they are
            None and `precision_recall_skipped` says why.

        Raises:
            UserError: The two come from different networks.
        """
        return comparison.compare(samples, reference, self.runtime.device)

    def distance(self, samples: FeatureStatistics, reference: FeatureStatistics) -> float:
        """Compute the FID alone, without the quadratic cost of precision and recall.

        Args:
            samples: The statistics of the generated images.
            reference: The statistics of the real images.

        Returns:
            The Fréchet distance between the two sets' features.

        Raises:
            UserError: The two come from different networks.
        """
        return comparison.distance(samples, reference)

    def _pixels(self, name: str, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """Check a model's images, and yield them as uint8 in batches that the network can take."""
        for images in batches:
            if images.ndim != 4 or not images.is_floating_point():
                raise UserError(f"{name}: expected float images [B, C, H, W], got {images.dtype} {list(images.shape)}")
            require_pictures(name, images.shape[1])
            if not images.isfinite().all():  # Rounding would turn them into valid pixels.
                raise RunError(f"{name}: some images hold NaN or infinity, so they have no FID")
            if len(images):
                yield from to_uint8(images.detach()).split(self.batch_size)


def cached_statistics(source: Source) -> FeatureStatistics:
    """Return the statistics that a source has cached. This needs no network."""
    assert source.statistics is not None
    statistics = replace(source.statistics, image_size=source.size)
    if statistics.count is not None and statistics.count <= len(statistics.mean):
        sizes = statistics.name, len(statistics.mean), statistics.count
        log.warning("%s: the covariance of %d features from only %d images is singular; FID is biased upwards", *sizes)
    return statistics
