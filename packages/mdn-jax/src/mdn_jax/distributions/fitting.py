"""Gaussian mixtures that are fitted to a sample by EM, and stored as plain arrays."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from mdn_jax.distributions.special import HALF_LOG_2PI

Mixture = dict[str, Any]  # It has `log_weights` [K], `means` [K, d] and lower-triangular `whiteners` [K, d, d].


def fit_mixture(points: NDArray[Any], sizes: tuple[int, ...], floor: float = 1e-6, iterations: int = 100) -> Mixture:
    """Fit a mixture to points [n, d].

    Args:
        points: The sample.
        sizes: Numbers of components. They are tried in order, for as long as BIC improves.
        floor: It is added to each variance, as a share of the sample's.
        iterations: The most iterations of EM.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture
    from threadpoolctl import threadpool_limits

    shift, scale = points.mean(0), np.where(points.std(0) > 0, points.std(0), 1)
    z = (points - shift) / scale
    fitted: list[Any] = []
    # One thread is the quickest for matrices this small, and gives the same sums on any number of cores.
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        for size in sizes:
            model = GaussianMixture(min(size, len(z)), reg_covar=floor, max_iter=iterations, random_state=0).fit(z)
            if fitted and model.bic(z) >= fitted[-1].bic(z):
                break
            fitted.append(model)
    best = fitted[-1]
    whiteners = best.precisions_cholesky_.swapaxes(1, 2) / scale
    arrays = {"log_weights": np.log(best.weights_), "means": shift + scale * best.means_, "whiteners": whiteners}
    return {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}


def mixture_log_prob(mixture: Mixture, points: Any) -> Array:
    """Return the log density of points [..., d]."""
    whiteners = mixture["whiteners"]
    z = jnp.einsum("kij,...kj->...ki", whiteners, points[..., None, :] - mixture["means"], precision="highest")
    each = jnp.log(jnp.diagonal(whiteners, axis1=1, axis2=2)) - 0.5 * jnp.square(z) - HALF_LOG_2PI
    return jax.nn.logsumexp(mixture["log_weights"] + each.sum(-1), -1)
