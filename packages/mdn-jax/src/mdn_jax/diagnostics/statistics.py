"""Calibration statistics for draws from any method: θ* is [B, d], and the draws are [B, n, d]."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdn_jax.data.floats import as_array, as_floats
from trainkeel.errors import UserError


def _pairs(theta: Any, samples: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    theta, samples = as_array(theta), as_array(samples)
    if any(np.ma.is_masked(array) or np.iscomplexobj(array) for array in (theta, samples)):
        raise UserError("theta and samples must be real numbers, none of them masked")
    if samples.ndim != 3 or theta.shape != samples.shape[::2]:
        raise UserError(f"expected theta [B, d] and samples [B, n, d], got {theta.shape} and {samples.shape}")
    if not (np.isfinite(theta).all() and np.isfinite(samples).all()):
        raise UserError("theta and samples must be finite")
    return theta, samples


def sbc_ranks(theta: Any, samples: Any, *, seed: int = 0) -> NDArray[np.int64]:
    """Rank the true values among their draws, for simulation-based calibration (Talts et al., 2018).

    Args:
        theta: The true parameters, [B, d].
        samples: The n draws for each, [B, n, d].
        seed: The seed that breaks ties.

    Returns:
        The number of draws below each true value, [B, d]. It is uniform on 0...n for a calibrated posterior.

    Raises:
        UserError: If the shapes do not match, or a value is not finite.

    Example:
        >>> sbc_ranks([[0.5]], [[[0.1], [0.2], [0.9]]]).tolist()
        [[2]]
    """
    theta, samples = _pairs(theta, samples)
    below, ties = (samples < theta[:, None]).sum(1), (samples == theta[:, None]).sum(1)
    return np.asarray(below + np.random.default_rng(seed).integers(ties + 1))


def coverage(theta: Any, samples: Any, levels: Any = (0.5, 0.9, 0.95), *, seed: int = 0) -> NDArray[np.float64]:
    """Measure how often central credible intervals hold the true values.

    Args:
        theta: The true parameters, [B, d].
        samples: The n draws for each, [B, n, d].
        levels: The nominal levels of the intervals.
        seed: The seed that breaks ties.

    Returns:
        The share of true values inside, [levels, d]. A share below its level means overconfidence.

    Raises:
        UserError: If the shapes do not match, or a value is not finite.
    """
    return central_coverage(spread_ranks(sbc_ranks(theta, samples, seed=seed), np.shape(samples)[1], seed), levels)


def spread_ranks(ranks: NDArray[Any], n: int, seed: int) -> NDArray[np.float64]:
    """Map ranks among n draws to numbers that are exactly uniform on (0, 1) if the ranks are uniform."""
    return np.asarray((ranks + np.random.default_rng([seed, 1]).random(ranks.shape)) / (n + 1))


def central_coverage(u: NDArray[Any], levels: Any) -> NDArray[np.float64]:
    """Return the share of scaled ranks u [B, d] inside the central interval of each level, [levels, d]."""
    return np.asarray((2 * np.abs(u - 0.5) <= np.reshape(levels, (-1, 1, 1))).mean(1))


def tarp(theta: Any, samples: Any, references: Any = None, *, seed: int = 0) -> NDArray[np.float64]:
    """Compute the TARP statistic, a joint test of coverage that needs no density (Lemos et al., 2023).

    Distances are scaled by the box that θ* and the draws span, so the result does not depend on units.

    Args:
        theta: The true parameters, [B, d].
        samples: The n draws for each, [B, n, d].
        references: A reference point for each, [B, d], in θ's units. By default they are uniform on that box.
        seed: The seed of those points and of breaking ties.

    Returns:
        The share of draws that lie nearer to the reference than θ* does, [B]. It is uniform if calibrated.

    Raises:
        UserError: If the shapes do not match, or a value is not finite.
    """
    theta, samples = _pairs(theta, samples)
    low = np.minimum(theta.min(0), samples.min((0, 1))).astype(np.float64)
    size = np.maximum(theta.max(0), samples.max((0, 1))) - low
    size, rng = np.where(size > 0, size, 1), np.random.default_rng(seed)
    references = low + size * rng.random(theta.shape) if references is None else as_floats(references, "references")
    if references.shape != theta.shape or not np.isfinite(references).all():
        raise UserError(f"references must be finite and have theta's shape {theta.shape}, got {references.shape}")
    true = np.square((theta - references) / size).sum(-1)[:, None]
    drawn = np.square((samples - references[:, None]) / size).sum(-1)
    return np.asarray(((drawn < true).sum(1) + rng.integers((drawn == true).sum(1) + 1)) / samples.shape[1])


def c2st(a: Any, b: Any, *, seed: int = 0) -> float:
    """Run the classifier two-sample test, with an MLP (Lueckmann et al., 2021).

    Args:
        a: One sample, [n, d].
        b: The other sample, [m, d]. The larger of the two is cut to the size of the smaller.
        seed: The seed of the classifier and the folds.

    Returns:
        The 5-fold accuracy, which is 0.5 if the classifier cannot tell the samples apart.

    Raises:
        UserError: If the widths differ, a sample has fewer than 10 rows, or a value is not finite.
    """
    from sklearn.model_selection import StratifiedKFold, cross_val_score
    from sklearn.neural_network import MLPClassifier

    a, b = (as_floats(sample, "a sample").reshape(len(sample), -1) for sample in (a, b))
    n = min(len(a), len(b))
    if a.shape[1] != b.shape[1] or n < 10:
        raise UserError(f"c2st needs two samples of one width and at least 10 rows, got {a.shape} and {b.shape}")
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise UserError("c2st needs finite samples; one holds NaN, inf or a masked entry")
    rng, std = np.random.default_rng(seed), a.std(0)
    # With unequal sizes, always guessing the larger sample would beat 0.5.
    both = np.concatenate([rng.permutation(sample)[:n] for sample in (a, b)])
    both = (both - a.mean(0)) / np.where(std > 0, std, 1)
    classifier = MLPClassifier((10 * a.shape[1],) * 2, max_iter=10_000, random_state=seed % 2**32)
    folds = StratifiedKFold(5, shuffle=True, random_state=seed % 2**32)
    with warnings.catch_warnings():
        # scikit-learn turns Ctrl-C into this warning, and would go on to score a classifier that is half trained.
        warnings.filterwarnings("error", "Training interrupted by user")
        try:
            scores = cross_val_score(classifier, both, np.repeat([0, 1], n), cv=folds, error_score="raise")
        except UserWarning as warning:
            if isinstance(warning.__context__, KeyboardInterrupt):
                raise warning.__context__ from None
            raise
    return float(scores.mean())
