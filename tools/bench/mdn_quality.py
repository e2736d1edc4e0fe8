"""`fit` with its defaults on sbibm's tasks. Every seed has a table and observations of its own."""

import jax
import numpy as np

import mdn_jax
from mdn_jax import diagnostics
from tools.bench.harness import Row
from tools.bench.mdn_peer import VERSION, sbi_log_density, train_sbi

ROWS, TEST_ROWS, SEEDS = 10_000, 2000, (0, 1, 2)
OBSERVATIONS, DRAWS = 5, 2000


def _tables(name: str, seed: int) -> tuple[mdn_jax.Simulations, mdn_jax.Simulations]:
    task = mdn_jax.get_task(name)
    train = mdn_jax.draw_simulations(task, ROWS, seed=200 + seed)
    test = mdn_jax.draw_simulations(task, TEST_ROWS, seed=300 + seed)
    return train, test


def _score(name: str, seed: int) -> dict[str, float]:
    data, test = _tables(name, seed)
    task = mdn_jax.get_task(name)
    posterior = mdn_jax.fit(data.theta, data.x, support=data.supports, seed=seed)
    assert task.log_prior is not None
    found = {"log density": np.mean(posterior.log_prob(test.theta, test.x)), "prior": task.log_prior(test.theta).mean()}
    found["90% coverage"] = np.mean(np.abs(posterior.cdf(test.theta, test.x) - 0.5) <= 0.45)
    if name == "gaussian_linear":
        found["exact"] = np.mean((-10 * (test.theta - test.x / 2) ** 2 - 0.5 * np.log(0.1 * np.pi)).sum(-1))
    if name == "two_moons" and task.reference:
        x, rng = test.x[:OBSERVATIONS], np.random.default_rng(seed)
        pairs = zip(x, posterior.sample(jax.random.key(seed), x, DRAWS), strict=True)
        found["C2ST"] = np.mean([diagnostics.c2st(task.reference(rng, one, DRAWS), draws) for one, draws in pairs])
    return {key: float(value) for key, value in found.items()}


def mdn_tasks() -> list[Row]:
    rows: list[Row] = []
    for name in ("two_moons", "gaussian_linear", "slcp"):
        scores = [_score(name, seed) for seed in SEEDS]
        rows.append({"task": name} | {key: float(np.mean([score[key] for score in scores])) for key in scores[0]})
    return rows


def mdn_slcp_peers() -> list[Row]:
    """Compare test log densities with sbi's estimators, on the first seed's table."""
    data, test = _tables("slcp", 0)
    densities = {"mdn-jax": _score("slcp", 0)["log density"]}
    densities |= {f"sbi {VERSION} {kind}": sbi_log_density(train_sbi(data, kind, 0), test) for kind in ("mdn", "nsf")}
    return [{"model": name, "log density": value} for name, value in densities.items()]
