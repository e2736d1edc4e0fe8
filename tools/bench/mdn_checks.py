"""The misfit test, and missing cells."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats

import mdn_jax
from tools.bench.harness import Row

ROWS, TEST_ROWS, LEVEL = 10_000, 2000, 0.05
Fault = Callable[[Any, np.random.Generator], Any]


def epidemic() -> mdn_jax.Task:
    """Return a stochastic SIR epidemic among 763 people, whose ill are counted on 14 days."""

    def simulator(rng: np.random.Generator, theta: Any) -> Any:
        (beta, gamma), counts = theta.T / 4, []
        susceptible, ill = np.full(len(theta), 762), np.ones(len(theta), int)
        for step in range(1, 14 * 4 + 1):
            infected = rng.binomial(susceptible, 1 - np.exp(-beta * ill / 763))
            susceptible, ill = susceptible - infected, ill + infected - rng.binomial(ill, 1 - np.exp(-gamma))
            if step % 4 == 0:
                counts.append(rng.poisson(ill + 0.1))
        return np.stack(counts, 1)

    return mdn_jax.Task([stats.uniform(0.5, 3.5), stats.uniform(0.1, 0.9)], simulator, batched=True)


def _at_peak(x: Any) -> Any:
    return np.arange(x.shape[1]) == x.argmax(1)[:, None]


FAULTS: dict[str, Fault] = {
    "a second wave": lambda x, rng: np.maximum(x, np.roll(x, x.shape[1] // 2, 1)),
    "the order reversed": lambda x, rng: x[:, ::-1],
    "the order shuffled": lambda x, rng: rng.permuted(x, axis=1),
    "each cell from another simulation": lambda x, rng: rng.permuted(x, axis=0),
    "every other cell halved": lambda x, rng: (
        x // 2 * (np.arange(x.shape[1]) % 2) + x * (1 - np.arange(x.shape[1]) % 2)
    ),
    "the peak not reported": lambda x, rng: np.where(_at_peak(x), 0, x),
    "running totals": lambda x, rng: x.cumsum(1) // 4,
    "stuck at the peak": lambda x, rng: np.maximum.accumulate(x, 1),
}


def mdn_misfit() -> list[Row]:
    """Count false alarms on fresh simulations, and alarms on faults that are cut to each column's training range."""
    logging.getLogger("mdn_jax").setLevel(logging.ERROR)
    rows, rng = [], np.random.default_rng(0)
    for name, task in {"epidemic": epidemic(), "lotka_volterra": mdn_jax.get_task("lotka_volterra")}.items():
        data, test = (mdn_jax.draw_simulations(task, n, seed=seed) for seed, n in ((200, ROWS), (300, TEST_ROWS)))
        posterior = mdn_jax.fit(data.theta, data.x, support=data.supports, overrides={"run.steps": 1})
        visible = test.x[test.x.max(1) >= 20]  # An epidemic that never starts has no shape to spoil.
        cases = {kind: fault(visible, rng).clip(data.x.min(0), data.x.max(0)) for kind, fault in FAULTS.items()}
        for kind, x in ({"none": test.x} | cases).items():
            alarms = np.mean(np.asarray(mdn_jax.infer(posterior, x, draws=1).misfit_p_value) < LEVEL)
            rows.append({"task": name, "fault": kind, "alarms": float(alarms)})
    return rows


def mdn_missing() -> list[Row]:
    """Compare with the exact posterior of gaussian_linear, when 30% of the cells are missing."""
    task, rng, rows = mdn_jax.get_task("gaussian_linear"), np.random.default_rng(0), []
    data, test = (mdn_jax.draw_simulations(task, ROWS, seed=seed) for seed in (200, 300))
    gappy, seen = (np.where(rng.random(x.shape) < 0.3, np.nan, x) for x in (data.x, test.x))
    exact = stats.norm(np.nan_to_num(seen) / 2, np.sqrt(np.where(np.isnan(seen), 0.1, 0.05))).logpdf(test.theta)
    for case, x, missing in (("complete, `missing=0.3`", data.x, 0.3), ("30% missing, `missing=0`", gappy, 0)):
        found = np.mean(mdn_jax.fit(data.theta, x, missing=missing).log_prob(test.theta, seen))
        rows.append({"training rows": case, "log density": float(found), "exact": float(exact.sum(1).mean())})
    return rows
