import numpy as np
import pytest

from mdn_jax import diagnostics
from mdn_jax.diagnostics.statistics import spread_ranks
from tests.recorded_cases import DATA


def test_recorded_ranks_and_tarp():
    data = np.load(DATA / "mdn_jax" / "diagnostics.npz")
    np.testing.assert_array_equal(diagnostics.sbc_ranks(data["theta"], data["samples"]), data["ranks"])
    np.testing.assert_allclose(
        diagnostics.tarp(data["theta"], data["samples"], data["references"]), data["tarp"], atol=1e-6
    )


def test_ties_are_broken_uniformly():
    ranks = diagnostics.sbc_ranks(np.ones((4000, 1)), np.ones((4000, 3, 1)))
    np.testing.assert_allclose(np.bincount(ranks.ravel()) / 4000, [0.25] * 4, atol=0.03)


def test_c2st_gives_the_bayes_accuracy_in_any_units_and_for_unequal_sizes():
    a, b, c = np.random.default_rng(0).normal(size=(3, 1500, 2)) * [1e-3, 1e3] + 5
    assert diagnostics.c2st(a, b[:500]) == pytest.approx(0.5, abs=0.04)
    assert diagnostics.c2st(a, c + np.array([1e-3, 0])) == pytest.approx(0.691, abs=0.03)


def test_tarp_sees_a_bias_whatever_the_units():
    rng = np.random.default_rng(0)
    theta, samples = rng.normal(size=(1000, 2)), rng.normal(size=(1000, 100, 2)) + np.array([1.5, 0])
    shares = diagnostics.tarp(theta, samples)
    assert np.abs(np.sort(shares) - np.linspace(0, 1, 1000)).max() > 0.1
    np.testing.assert_array_equal(diagnostics.tarp(theta * [1e-4, 1e5] + 7, samples * [1e-4, 1e5] + 7), shares)


@pytest.mark.parametrize(
    ("shift", "scale", "gain", "verdict"),
    [
        (0, 1, 1, "calibrated, as far as 1,000 simulations can tell"),
        (0, 0.7, 1, "overconfident in beta (its 90% intervals cover 7"),
        (0, 1.4, 1, "underconfident in beta"),
        (0.3, 1, 1, "biased high in beta (5"),
        (0, 1, 0, "calibrated, as far as 1,000 simulations can tell; x tells it next to nothing about beta"),
    ],
)
def test_the_verdict_names_the_fault_and_the_parameter(shift, scale, gain, verdict):
    rng = np.random.default_rng(1)
    theta, samples = rng.normal(size=(1000, 2)), rng.normal(size=(1000, 200, 2)) * [1, scale] + [0, shift]
    u, gains = spread_ranks(diagnostics.sbc_ranks(theta, samples), 200, 0), np.ones((1000, 2)) * [1, gain]
    found = diagnostics.Assessment(("alpha", "beta"), u, None, rng.random(1000), None, gains, np.zeros(2))
    assert found.verdict.startswith(verdict) and "alpha" not in found.verdict
    assert diagnostics.coverage(theta, samples, [0.9])[0, 0] == pytest.approx(0.9, abs=0.025)


def verdict_of(levels, joint=False):
    """For a posterior whose smallest sets around θ* have these levels, on either side in turn."""
    even, signs = (np.arange(len(levels)) + 0.5) / len(levels), (-1) ** np.arange(len(levels))
    marginal = even if joint else 0.5 + signs * levels / 2
    gain = np.ones((len(levels), 1))
    return diagnostics.Assessment(
        ("a",), marginal[:, None], levels if joint else None, even, None, gain, gain[0]
    ).verdict


@pytest.mark.parametrize(
    ("covered", "verdict"),
    [
        ((0.65, 0.91), "underconfident {} (its 50% {} cover 65%)"),
        ((0.40, 0.82), "overconfident {} (its 90% {} cover 82%)"),
        ((0.70, 0.80), "miscalibrated {} (its 50% {} cover 70%, but its 90% {} cover 80%)"),
        ((0.52, 0.908), "slightly underconfident {} (its 50% {} cover 52.0%)"),
    ],
)
def test_the_verdict_quotes_a_level_that_shows_its_fault(covered, verdict):
    levels = np.interp((np.arange(20_000) + 0.5) / 20_000, [0, *covered, 1], [0, 0.5, 0.9, 1])
    assert verdict_of(levels) == verdict.format("in a", "intervals", "intervals")
    assert verdict_of(levels, joint=True) == verdict.format("jointly", "regions", "regions")


def test_a_trained_posterior_passes_and_fails_on_other_data(awkward):
    posterior, theta, x = awkward
    results = diagnostics.assess(posterior, theta, x, draws=100).to_dict()
    assert results["calibrated"] and results["coverage_90"] == pytest.approx(0.9, abs=0.03)
    assert results["log_density"] == pytest.approx(posterior.log_prob(theta, x).mean().item(), abs=1e-3)
    noisier = theta + np.random.default_rng(0).normal(size=theta.shape) * [0, 0.3]
    assert diagnostics.assess(posterior, noisier, x, draws=100).verdict.startswith("overconfident in level")
