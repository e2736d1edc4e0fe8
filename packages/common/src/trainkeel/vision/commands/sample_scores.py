"""Score a model's samples against real images, for the `eval` command. This module needs torch."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from trainkeel.errors import UserError
from trainkeel.torch import Batches, Runtime, in_turns
from trainkeel.vision.data.image_set import ImageSet
from trainkeel.vision.data.subsets import Subset
from trainkeel.vision.fidelity.scorer import Scorer
from trainkeel.vision.metrics.pixel_frechet import pooled_pixels, principal_distance


class EvalKeys(Protocol):
    """The `eval.` keys that the image packages have in common."""

    @property
    def batch_size(self) -> int: ...
    @property
    def samples(self) -> int: ...
    @property
    def fit_images(self) -> int: ...
    @property
    def features(self) -> str | None: ...
    @property
    def feature_weights(self) -> str | None: ...
    @property
    def sample_reference(self) -> str | None: ...


class LabelledPixels(NamedTuple):
    """Real images as the pixel scores see them."""

    pixels: np.ndarray  # [n, D] in [0, 1], from `pooled_pixels`.
    labels: np.ndarray | None  # [n]


# Computes further scores from the training images (or None), the test images and the samples' pixels [n, D].
ExtraScores = Callable[[LabelledPixels | None, LabelledPixels, np.ndarray], dict[str, Any]]


def check_scored_split(split: str) -> None:
    """Refuse a split that `eval` does not score."""
    if split not in ("test", "validation"):
        raise UserError(f"split: expected test or validation, got {split!r}")


def open_scorer(settings: EvalKeys, runtime: Runtime) -> Scorer | None:
    """Load the feature network that `eval.features` names, or return None if it names none."""
    if not settings.features:
        return None
    return Scorer(settings.features, runtime, settings.feature_weights, settings.batch_size)


def fid_scores(
    scorer: Scorer, name: str, batches: Iterator[Tensor], reference: str | None, test: ImageSet
) -> dict[str, Any]:
    """Compare this rank's `batches` with `reference`, cropped to the size of the test images, or else with those."""
    real = scorer.of_source(reference or test, test.shape[1:])
    return scorer.compare(scorer.of_batches(name, batches), real)


def score_samples(
    batches: Iterator[Tensor],
    train: ImageSet | None,
    test: ImageSet,
    settings: EvalKeys,
    runtime: Runtime,
    workers: int,
    scorer: Scorer | None,
    extra_scores: ExtraScores | None = None,
) -> dict[str, Any]:
    """Score `eval.samples` samples against the test images. Every rank must call this, and gets the same result.

    Args:
        batches: This rank's samples [B, C, H, W] in [-1, 1], drawn as `seeded_batches` says. They are read once.
        train: The images whose principal components are used. None uses those of `test`.
        test: The real images to compare with.
        settings: The `eval.` section.
        runtime: The ranks that draw.
        workers: The number of processes that load real images.
        scorer: The result of `open_scorer`.
        extra_scores: A package's own scores of the pixels. It runs on the main rank, unless a set has under 2 images.

    Returns:
        `sample_fid` if there is a scorer, `frechet_distance`, `frechet_features` and the extra scores.
    """
    results: dict[str, Any] = {}
    pooled: list[Tensor] = []

    def pooled_on_the_way() -> Iterator[Tensor]:
        # Drawing is slow, so one pass serves both the FID and the pixel scores.
        for images in batches:
            pooled.append(pooled_pixels(images))
            yield images

    def real_pixels(images: ImageSet) -> LabelledPixels:
        subset = Subset(images, settings.fit_images)
        loader = Batches(subset, settings.batch_size * runtime.size, workers=workers, ranks=runtime)
        rows = (pooled_pixels(batch["images"]) for batch in loader.in_order())
        pixels = np.concatenate(list(in_turns(rows, len(subset), runtime)))
        return LabelledPixels(pixels, None if images.labels is None else images.labels[subset.indices])

    if scorer is not None:
        results["sample_fid"] = fid_scores(scorer, "samples", pooled_on_the_way(), settings.sample_reference, test)
    # The FID has used up `batches`, if it ran. Otherwise they are drawn now, under a progress bar.
    rows = itertools.chain(pooled, map(pooled_pixels, batches))
    samples = np.concatenate(list(in_turns(rows, settings.samples, runtime, "sampling")))
    fitted = None if train is None else real_pixels(train)
    scored = real_pixels(test)

    def pixel_scores() -> dict[str, Any]:
        basis = "the scored images' pixels" if fitted is None else "the training images' pixels"
        scores = principal_distance((fitted or scored).pixels, scored.pixels, samples, basis)
        if extra_scores is not None and scores["frechet_distance"] is not None:
            scores |= extra_scores(fitted, scored, samples)
        return scores

    return results | runtime.on_main(pixel_scores)
