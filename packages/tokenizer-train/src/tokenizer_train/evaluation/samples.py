"""Scores of samples that need no pretrained network: all are computed from pixels in [0, 1]."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from tokenizer_train.datasets import Subset, in_turns
from trainkeel.torch import Batches, Runtime
from trainkeel.vision import Moments, frechet_distance

__all__ = ["frechet_distance", "pixel_features", "real_features", "score_samples", "shrink"]

COMPONENTS = 64
LARGEST_SIDE = 32


def shrink(images: Tensor) -> Tensor:
    """To at most 32 pixels a side, on the CPU."""
    return F.adaptive_avg_pool2d(images.cpu(), (min(images.shape[2], LARGEST_SIDE), min(images.shape[3], LARGEST_SIDE)))


def pixel_features(batches: Iterator[Tensor], count: int, runtime: Runtime, title: str | None = None) -> np.ndarray:
    """[count, D] from each rank's images [B, C, H, W]."""
    return np.concatenate(list(in_turns((shrink(x).flatten(1) / 2 + 0.5 for x in batches), count, runtime, title)))


def real_features(
    images: Subset, runtime: Runtime, batch_size: int, workers: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """`pixel_features` of a set, and its labels."""
    batches = Batches(images, batch_size * runtime.size, workers=workers, ranks=runtime).in_order()
    labels = images.dataset.labels
    return pixel_features((batch["images"] for batch in batches), len(images), runtime), (
        None if labels is None else labels[images.indices]
    )


def score_samples(
    train: tuple[np.ndarray, np.ndarray | None],
    test: tuple[np.ndarray, np.ndarray | None],
    samples: tuple[np.ndarray, np.ndarray | None],
) -> dict[str, Any]:
    """Compare (features, labels) of samples with the test images', by models fitted on the training images'."""
    if min(len(train[0]), len(test[0]), len(samples[0])) < 2:
        return {"frechet_distance": None, "frechet_features": "none: a set has fewer than 2 images"}
    moments = _moments(train[0])
    components = np.linalg.eigh(moments.covariance)[1][:, ::-1][:, : min(COMPONENTS, len(train[0]) - 1)]
    real, fake = (_moments((x - moments.mean) @ components) for x, _ in (test, samples))
    scores: dict[str, Any] = {
        "frechet_distance": frechet_distance(fake.mean, fake.covariance, real.mean, real.covariance),
        "frechet_features": f"{components.shape[1]} principal components of the training images' pixels",
    }
    if train[1] is None or test[1] is None or samples[1] is None or len(np.unique(train[1])) < 2:
        return scores
    judge = _logistic_regression(train[0] - moments.mean.astype(np.float32), train[1])
    scores["class_accuracy"] = float(np.mean(judge.predict(samples[0] - moments.mean) == samples[1]))
    scores["real_class_accuracy"] = float(np.mean(judge.predict(test[0] - moments.mean) == test[1]))
    pairs = [(samples[0][samples[1] == label], test[0][test[1] == label]) for label in np.unique(samples[1])]
    if ratios := [_spread(a) / _spread(b) for a, b in pairs if min(len(a), len(b)) > 1 and _spread(b) > 0]:
        scores |= {"class_spread": float(np.mean(ratios)), "class_spread_min": min(ratios)}
    return scores


def _moments(rows: np.ndarray) -> Moments:
    moments = Moments()
    for start in range(0, len(rows), 4096):
        moments.update(rows[start : start + 4096])
    return moments


def _spread(rows: np.ndarray) -> float:
    """The root-mean-square distance from the mean."""
    return float(np.sqrt(rows.var(0, ddof=1).sum()))


def _logistic_regression(features: np.ndarray, labels: np.ndarray) -> Any:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # Its accuracy settles long before; it is reported.
        return LogisticRegression(max_iter=100).fit(features, labels)
