"""mdn-jax beside sbi's spline flow, on two moons."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import mdn_jax
from tools.bench.harness import Row, race
from tools.bench.mdn_peer import VERSION, sbi_log_density, sbi_sample, train_sbi

ROWS, TEST_ROWS, DRAWS = 10_000, 2000, 100_000


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def _draw(posterior: mdn_jax.Posterior, x: Any) -> None:
    posterior.sample(jax.random.key(0), x, DRAWS).block_until_ready()


def mdn_vs_sbi() -> list[Row]:
    task, peer = mdn_jax.get_task("two_moons"), f"sbi {VERSION} nsf"
    data, test = (mdn_jax.draw_simulations(task, n, seed=seed) for seed, n in ((100, ROWS), (101, TEST_ROWS)))
    fit = mdn_jax.fit  # Imported before the clock starts.
    flow, theirs = _timed(partial(train_sbi, data, "nsf", 0))
    rows: list[Row] = []
    for model, target in (("joint", 50), ("copula", 5)):
        jax.clear_caches()
        posterior, ours = _timed(
            partial(fit, data.theta, data.x, support=data.supports, overrides={"model.kind": model})
        )
        times = {"ours, s": ours, "peer, s": theirs, "ratio": theirs / ours, "target": 5}
        quality = {"log density": float(np.mean(posterior.log_prob(test.theta, test.x)))}
        quality["peer's"] = sbi_log_density(flow, test)
        rows.append({"case": f"train {model}, compilation included", "peer": peer, **times, **quality})
        drawing = race(partial(_draw, posterior, test.x[0]), partial(sbi_sample, flow, test.x[0], DRAWS))
        rows.append({"case": f"{DRAWS:,} draws from {model}", "peer": peer, **drawing, "target": target})
    return rows
