"""Scores of samples that need no pretrained network: all are computed from pixels in [0, 1]."""

import warnings
from typing import Any

import numpy as np

from trainkeel.vision.metrics import pixels_of, principal_distance


def score_samples(
    train: tuple[np.ndarray, np.ndarray | None] | None,
    test: tuple[np.ndarray, np.ndarray | None],
    samples: tuple[np.ndarray, np.ndarray | None],
) -> dict[str, Any]:
    """Compare (features, labels) of samples with the test images', by models fitted on the training images'.

    Without `train`, the models are fitted on the test images. They can still judge samples, but not those images.
    """
    held_out, train = train is not None, train or test
    scores = principal_distance(train[0], test[0], samples[0], pixels_of(held_out))
    if scores["frechet_distance"] is None:
        return scores
    if train[1] is None or test[1] is None or samples[1] is None or len(np.unique(train[1])) < 2:
        return scores
    mean = train[0].mean(0, dtype=np.float64)
    judge = _logistic_regression(train[0] - mean.astype(np.float32), train[1])
    scores["class_accuracy"] = float(np.mean(judge.predict(samples[0] - mean) == samples[1]))
    scores["real_class_accuracy"] = float(np.mean(judge.predict(test[0] - mean) == test[1])) if held_out else None
    pairs = [(samples[0][samples[1] == label], test[0][test[1] == label]) for label in np.unique(samples[1])]
    if ratios := [_spread(a) / _spread(b) for a, b in pairs if min(len(a), len(b)) > 1 and _spread(b) > 0]:
        scores |= {"class_spread": float(np.mean(ratios)), "class_spread_min": min(ratios)}
    return scores


def _spread(rows: np.ndarray) -> float:
    """The root-mean-square distance from the mean."""
    return float(np.sqrt(rows.var(0, ddof=1).sum()))


def _logistic_regression(features: np.ndarray, labels: np.ndarray) -> Any:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # Its accuracy settles long before; it is reported.
        return LogisticRegression(max_iter=100).fit(features, labels)
