import jax
import numpy as np

from mdn_jax.distributions.splines import inverse_spline, spline


def test_a_spline_has_its_inverse_and_its_derivative_and_starts_as_the_identity():
    rng = np.random.default_rng(0)
    raw, y = rng.normal(size=(3 * 6 - 1, 400)).astype("f4"), np.linspace(-6, 6, 400, dtype="f4")
    z, log_slope = jax.jit(spline)(raw, y)
    np.testing.assert_allclose(jax.jit(inverse_spline)(raw, z), y, atol=2e-3)
    np.testing.assert_allclose(np.log(jax.jit(jax.grad(lambda y: spline(raw, y)[0].sum()))(y)), log_slope, atol=1e-3)
    np.testing.assert_allclose(jax.jit(spline)(0 * raw, y)[0], y, atol=1e-5)
