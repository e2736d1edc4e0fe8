"""mdn-jax beside sbi's spline flow, on two moons."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import mdn_jax
from tools.bench.harness import REPEATS, Row, compare, race, spread
from tools.bench.mdn_peer import VERSION, sbi_log_density, sbi_sample, train_sbi

ROWS, TEST_ROWS, DRAWS = 10_000, 2000, 100_000
DRAW_TARGETS: dict[Any, int] = {"joint": 50, "copula": 5}


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def _draw(posterior: mdn_jax.Posterior, x: Any) -> None:
    posterior.sample(jax.random.key(0), x, DRAWS).block_until_ready()


def mdn_vs_sbi() -> list[Row]:
    task, peer = mdn_jax.get_task("two_moons"), f"sbi {VERSION} nsf"
    data, test = (mdn_jax.draw_simulations(task, n, seed=seed) for seed, n in ((100, ROWS), (101, TEST_ROWS)))
    fit, posteriors = mdn_jax.fit, {}  # Imported before the clock starts.
    seconds: dict[Any, list[float]] = {model: [] for model in DRAW_TARGETS}
    for repeat in range(REPEATS):
        if repeat == REPEATS // 2:  # sbi takes minutes, so it trains once, in the middle of our repeats.
            flow, theirs = _timed(partial(train_sbi, data, "nsf", 0))
        for model, times in seconds.items():
            jax.clear_caches()
            posteriors[model], ours = _timed(partial(fit, data.theta, data.x, support=data.supports, model=model))
            times.append(ours)
    jax.clear_caches()
    # Its log density is left out: it is normalised by sampling for each test row, which takes longer than all the rest.
    _, ours = _timed(partial(fit, data.theta, data.x, support=data.supports, preset="accurate"))
    rows: list[Row] = [{"case": "train `--preset accurate`", "peer": peer, **compare([ours], [theirs]), "target": 1}]
    for model, posterior in posteriors.items():
        row = {"case": f"train `{model}`", "peer": peer, **compare(seconds[model], [theirs] * REPEATS), "target": 5}
        densities = np.mean(posterior.log_prob(test.theta, test.x)), sbi_log_density(flow, test)
        rows.append(row | {"peer, s": spread([theirs]), "test log densities": "{:.2f}, {:.2f}".format(*densities)})
        drawing = race(partial(_draw, posterior, test.x[0]), partial(sbi_sample, flow, test.x[0], DRAWS), repeats=11)
        rows.append({"case": f"{DRAWS:,} draws from `{model}`", "peer": peer, **drawing, "target": DRAW_TARGETS[model]})
    return rows
