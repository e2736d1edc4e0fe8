import numpy as np
import pytest

import mdn_jax

# Enough to learn a one-dimensional problem, and quick to compile.
SMALL = {
    "run.steps": 40,
    "model.hidden": [32, 32],
    "model.components": 2,
    "model.summary_width": 16,
    "optimizer.name": "adamw",
    "optimizer.warmup": 20,
}


def small_fit(theta, x, overrides=None, **options):
    return mdn_jax.fit(theta, x, overrides=SMALL | (overrides or {}), **options)


@pytest.fixture(scope="session")
def awkward():
    """A bounded and a free parameter, seen through a noisy, a heavy-tailed, a constant and a far-offset column."""
    rng = np.random.default_rng(0)
    theta = np.stack([rng.uniform(0.1, 0.7, 6000), rng.normal(size=6000)], 1)
    counts = rng.poisson(np.exp(4 + theta[:, 1])).astype(float)
    counts[::200] = 1e9
    x = np.stack([theta[:, 0] + 0.05 * rng.normal(size=6000), counts, np.full(6000, 0.1), 2e9 + rng.random(6000)], 1)
    about = {"names": ["rate", "level"], "columns": ["seen", "count", "fixed", "clock"]}
    return small_fit(theta[:5000], x[:5000], support={"rate": (0.1, 0.7)}, **about), theta[5000:], x[5000:]
