"""The Fréchet distance between two Gaussians, and the streaming moments that describe them."""

import logging

import numpy as np
from numpy.typing import ArrayLike

from trainkeel.errors import UserError
from trainkeel.vision.formats.casts import real_array

logger = logging.getLogger(__name__)


def frechet_distance(mean1: ArrayLike, cov1: ArrayLike, mean2: ArrayLike, cov2: ArrayLike) -> float:
    """Compute the Fréchet distance between two Gaussians, ‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2(Σ₁Σ₂)^½).

    Args:
        mean1: The first mean, [D].
        cov1: The first covariance, [D, D].
        mean2: The second mean, [D].
        cov2: The second covariance, [D, D].

    Returns:
        The distance. It is finite and at least 0, also for singular covariances.

    Raises:
        UserError: The shapes do not fit together, or a value is not finite.

    Example:
        >>> frechet_distance([0, 0], np.eye(2), [3, 4], np.eye(2))
        25.0
    """
    parts = [real_array(part, "the moments") for part in (mean1, cov1, mean2, cov2)]
    m1, s1, m2, s2 = parts
    if m1.ndim != 1 or m2.shape != m1.shape or not s1.shape == s2.shape == (m1.size, m1.size):
        shapes = ", ".join(str(part.shape) for part in parts)
        raise UserError(f"the Fréchet distance needs means [D] and covariances [D, D] of one D; got {shapes}")
    if not all(np.isfinite(part).all() for part in parts):
        raise UserError("the Fréchet distance needs finite means and covariances; got NaN or infinity")
    # With Σ₁ = RRᵀ, Σ₁Σ₂ has the eigenvalues of the symmetric RᵀΣ₂R, so no complex root can arise.
    values, vectors = np.linalg.eigh((s1 + s1.T) / 2)
    root = vectors * _roots(values)
    cross = _roots(np.linalg.eigvalsh(root.T @ ((s2 + s2.T) / 2) @ root)).sum()
    return max(0.0, float(np.square(m1 - m2).sum() + np.trace(s1) + np.trace(s2) - 2 * cross))


def _roots(eigenvalues: np.ndarray) -> np.ndarray:
    """Return square roots, taking rounding errors for zero, since the root would magnify 1e-16 to 1e-8."""
    noise = eigenvalues.max(initial=0.0) * np.finfo(np.float64).eps
    return np.asarray(np.sqrt(np.where(eigenvalues > noise, eigenvalues, 0.0)))


class Moments:
    """The mean and covariance of rows that arrive in batches, in float64 (the update of Chan et al., 1979).

    Attributes:
        count: The number of rows so far.

    Example:
        >>> moments = Moments()
        >>> moments.update([[0.0], [2.0]])
        >>> moments.update([[4.0]])
        >>> moments.mean.tolist(), moments.covariance.round(6).tolist()
        ([2.0], [[4.0]])
    """

    def __init__(self) -> None:
        self.count = 0
        self._mean: np.ndarray = np.zeros(0)
        self._scatter: np.ndarray = np.zeros((0, 0))  # The sum of the centred rows' outer products.

    def update(self, features: ArrayLike) -> None:
        """Add a batch of rows.

        Args:
            features: An array or a tensor [B, D].

        Raises:
            ValueError: The batch does not have two axes, or its D differs from that of earlier rows.
        """
        rows = real_array(features, "the features")
        if rows.ndim != 2:
            raise ValueError(f"expected features [B, D], got {rows.shape}")
        if len(rows):
            mean = rows.mean(axis=0)
            centred = rows - mean
            self._add(len(rows), mean, centred.T @ centred)

    def merge(self, other: "Moments") -> None:
        """Add the rows that another `Moments` has seen, such as that of another rank.

        Args:
            other: The moments to add. They stay unchanged.
        """
        if other.count:
            self._add(other.count, other._mean, other._scatter)

    @property
    def mean(self) -> np.ndarray:
        """The mean [D]. It needs at least one row."""
        if not self.count:
            raise UserError("a mean needs at least 1 image, got 0")
        return self._mean.copy()

    @property
    def covariance(self) -> np.ndarray:
        """The covariance [D, D], divided by n − 1. It needs two rows, and warns if n is at most D."""
        if self.count < 2:
            raise UserError(f"a covariance needs at least 2 images, got {self.count}")
        if self.count <= len(self._mean):
            logger.warning(
                "the covariance of %d features from only %d images is singular; its Fréchet distance is biased upwards",
                len(self._mean),
                self.count,
            )
        return np.asarray(self._scatter / (self.count - 1))

    def _add(self, count: int, mean: np.ndarray, scatter: np.ndarray) -> None:
        if not self.count:
            self._mean, self._scatter = np.zeros_like(mean), np.zeros_like(scatter)
        if mean.shape != self._mean.shape:
            raise ValueError(f"expected {len(self._mean)} features, got {len(mean)}")
        shift = mean - self._mean
        share = count / (self.count + count)
        self._scatter += scatter + np.outer(shift, shift * (self.count * share))
        self._mean += shift * share
        self.count += count
