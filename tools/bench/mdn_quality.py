"""`fit` with its defaults on sbibm's tasks."""

import numpy as np

import mdn_jax
from mdn_jax.data.sbibm_tasks import SBIBM
from tools.bench.harness import Row

ROWS, TEST_ROWS = 10_000, 2000


def _score(name: str) -> dict[str, float]:
    task = mdn_jax.get_task(name)
    data, test = (mdn_jax.draw_simulations(task, n, seed=seed) for seed, n in ((200, ROWS), (300, TEST_ROWS)))
    posterior = mdn_jax.fit(data.theta, data.x, support=data.supports)
    assert task.log_prior is not None
    found = {"log density": np.mean(posterior.log_prob(test.theta, test.x)), "prior": task.log_prior(test.theta).mean()}
    found["90% coverage"] = np.mean(np.abs(posterior.cdf(test.theta, test.x) - 0.5) <= 0.45)
    if name == "gaussian_linear":
        found["exact"] = np.mean((-10 * (test.theta - test.x / 2) ** 2 - 0.5 * np.log(0.1 * np.pi)).sum(-1))
    return {key: float(value) for key, value in found.items()}


def mdn_tasks() -> list[Row]:
    return [{"task": name} | _score(name) for name in SBIBM]
