"""Scores of class-conditional samples that need no pretrained network. They are computed from pixels in [0, 1]."""

import warnings
from typing import Any

import numpy as np

from trainkeel.vision.commands.sample_scores import LabelledPixels


def class_scores(
    train: LabelledPixels | None, test: LabelledPixels, samples: np.ndarray, labels: np.ndarray
) -> dict[str, Any]:
    """Score whether the `samples` [n, D] show the classes that were asked for, and vary as much as real images.

    A linear classifier is fitted on `train`. Without `train` it is fitted on `test`, and then judges only the samples.
    """
    fitted = train or test
    if fitted.labels is None or test.labels is None or len(np.unique(fitted.labels)) < 2:
        return {}
    mean = fitted.pixels.mean(0, dtype=np.float64)
    classifier = _logistic_regression(fitted.pixels - mean.astype(np.float32), fitted.labels)
    scores = {
        "class_accuracy": float(classifier.score(samples - mean, labels)),
        "real_class_accuracy": None if train is None else float(classifier.score(test.pixels - mean, test.labels)),
    }
    pairs = [(samples[labels == label], test.pixels[test.labels == label]) for label in np.unique(labels)]
    ratios = [_spread(a) / _spread(b) for a, b in pairs if min(len(a), len(b)) > 1 and _spread(b) > 0]
    if ratios:
        scores |= {"class_spread": float(np.mean(ratios)), "class_spread_min": min(ratios)}
    return scores


def _spread(rows: np.ndarray) -> float:
    """Return the rows' root-mean-square distance from their mean."""
    return float(np.sqrt(rows.var(0, ddof=1).sum()))


def _logistic_regression(features: np.ndarray, labels: np.ndarray) -> Any:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings():
        # The accuracy settles long before the solver converges, and real_class_accuracy reports it.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return LogisticRegression(max_iter=100).fit(features, labels)
