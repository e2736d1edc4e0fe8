import numpy as np
import pytest

from mdn_jax.diagnostics import Assessment
from mdn_jax.diagnostics.dependence import dependence_scores


def pairs(rng, correlations, n):
    """A coin and a level, which depend on each other for the observations whose correlation is not 0."""
    first, second = rng.normal(size=(2, len(correlations), n))
    return np.stack([first > 0, correlations[:, None] * first + np.sqrt(1 - correlations[:, None] ** 2) * second], -1)


def verdict(scores):
    uniform = (np.arange(1000) + 0.5) / 1000
    marginal = np.stack([uniform] * 2, 1)
    return Assessment(("model", "beta"), marginal, None, uniform, None, 1 + marginal, np.ones(2), scores).verdict


@pytest.mark.parametrize(("signs", "kept"), [([1, 0, 0, 0, 0], 0.0), ([1, -1], 0.4)])
def test_a_lost_dependence_is_named_although_the_marginals_are_right(signs, kept):
    rng, correlations = np.random.default_rng(0), 0.95 * np.resize(signs, 1000)
    theta = pairs(rng, correlations, 1)[:, 0]
    assert (
        verdict(dependence_scores(theta, pairs(rng, kept * correlations, 200))) == "wrong in how beta depends on model"
    )
    assert verdict(dependence_scores(theta, pairs(rng, correlations, 200))).startswith("calibrated")


def test_the_scores_of_an_exact_posterior_are_standard_normal():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(500, 31, 20)) + rng.normal(size=(500, 31, 1)) * rng.normal(size=(500, 1, 20))
    scores = dependence_scores(points[:, 0], points[:, 1:])[:, *np.triu_indices(20, 1)]
    assert scores.std(1) == pytest.approx([1, 1], abs=0.2)
