"""Tests whether the draws have the right dependence between each pair of parameters.

Marginal ranks cannot see a lost dependence, and joint tests drown it if it matters for few observations. Under the
exact posterior θ* is exchangeable with its draws, so the product of two of its ranks has a known mean and variance.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

BLOCK = 64  # The number of simulations that are ranked at once.


def dependence_scores(theta: NDArray[Any], samples: NDArray[Any]) -> NDArray[np.float64]:
    """Return standard normal scores [2, d, d] for θ* [B, d] and its draws [B, n, d].

    The first is positive where θ* of two parameters rise together more than their draws do. The second is positive
    where the draws' dependence, whichever its sign for each observation, is too weak.
    """
    d = theta.shape[1]
    sums, variances = np.zeros((2, d, d)), np.zeros((2, d, d))
    for start in range(0, len(theta), BLOCK):
        points = np.concatenate([theta[start : start + BLOCK, None], samples[start : start + BLOCK]], 1)
        count = points.shape[1]
        u = (stats.rankdata(points, axis=1) - (count + 1) / 2) / count  # [B, 1 + n, d], with mean 0.
        mean, square = (v.swapaxes(1, 2) @ v / count for v in (u, u**2))
        excess, variance = u[:, 0, :, None] * u[:, 0, None] - mean, square - mean**2
        sums += np.stack([excess, excess * mean]).sum(1)
        variances += np.stack([variance, variance * mean**2]).sum(1)
    # A product is at most 1/4. Adding that term's variance keeps a handful of rows from passing for a normal sum.
    floors = np.array([1 / 16, 1 / 16 / 12**2])[:, None, None]
    return np.asarray(np.triu(sums / np.sqrt(variances + floors), 1))
