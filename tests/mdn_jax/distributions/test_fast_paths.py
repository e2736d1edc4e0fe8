"""Each fast path gives the result of its plain form."""

import jax
import numpy as np
import pytest

from mdn_jax.distributions.gaussian_mixture import GaussianMixture
from mdn_jax.distributions.marginals import Marginals
from mdn_jax.runtime.compiling import compiled


@pytest.fixture
def both_ways(monkeypatch):
    """Return a function's results with the fast paths on and off. That includes the compiler's options."""

    def run(function, *arguments):
        results = []
        for setting in ("1", "0"):
            monkeypatch.setenv("TRAINKEEL_FAST_PATHS", setting)
            results.append(compiled(lambda *given: function(*given))(*arguments))  # A new function is traced anew.
        return results

    return run


def test_unrolled_draws_equal_the_plain_ones(both_ways):
    rng = np.random.default_rng(0)
    factor = (rng.uniform(0.5, 1, (3, 3, 2)) * np.tri(3)[..., None]).astype("f4")
    mixture = GaussianMixture(np.log([0.3, 0.7]), rng.normal(size=(3, 2)), factor, None, None)
    fast, plain = both_ways(lambda mixture: mixture.sample(jax.random.key(0), 100), mixture)
    np.testing.assert_allclose(fast, plain, atol=1e-5)


def test_quantiles_from_the_table_and_their_derivatives_equal_the_plain_ones(both_ways):
    marginals = Marginals(("gaussian",), *np.array([[np.log([0.3, 0.7])], [[-1, 2]], [[0.5, 1]]], "f4"))
    scores = np.linspace(-4, 4, 200, dtype="f4")[:, None]  # They are enough for the table to be used.
    fast, plain = both_ways(lambda s: jax.jvp(marginals.invert, (s,), (np.ones_like(scores),)), scores)
    np.testing.assert_allclose(fast, plain, rtol=1e-4, atol=1e-4)
