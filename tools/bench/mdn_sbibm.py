"""mdn-jax and sbi on the benchmark sbibm, with 10,000 simulations and its first three observations.

The observations and the reference draws are read from sbibm's wheel, which is never imported.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.model_selection import KFold
from sklearn.neural_network import MLPClassifier

import mdn_jax
from mdn_jax.data.sbibm_tasks import SBIBM
from tools.bench.harness import Row, fetch_peer
from tools.bench.mdn_peer import VERSION, sbi_sample, train_sbi

ROWS, DRAWS, OBSERVATIONS = 10_000, 10_000, (1, 2, 3)
HARD = ("slcp", "lotka_volterra", "bernoulli_glm", "sir")
# These tasks share another's parameters and reference, and have their own file of the observation.
VARIANTS = {"slcp_distractors": ("slcp", "_distractors"), "bernoulli_glm_raw": ("bernoulli_glm", "_raw")}


def _published(name: str, number: int) -> tuple[Any, Any]:
    """Return one of the benchmark's observations, [p], and the draws from its exact posterior."""
    parent, suffix = VARIANTS.get(name, (name, ""))
    folder = fetch_peer("sbibm", "sbibm==1.1.0") / "sbibm" / "tasks" / parent / "files" / f"num_observation_{number}"
    files = f"observation{suffix}.csv", "reference_posterior_samples.csv.bz2"
    observation, reference = (np.loadtxt(folder / file, delimiter=",", skiprows=1) for file in files)
    return observation, reference


def _c2st(reference: Any, draws: Any) -> float:
    """Score by sbibm's recipe, but on the first of its five folds only."""
    points = (np.concatenate([reference, draws]) - reference.mean(0)) / reference.std(0, ddof=1)
    is_drawn = np.arange(len(points)) >= len(reference)
    train, test = next(KFold(5, shuffle=True, random_state=1).split(points))
    classifier = MLPClassifier((10 * points.shape[1],) * 2, max_iter=10_000, random_state=1)
    classifier.fit(points[train].astype(np.float32), is_drawn[train])
    return float(classifier.score(points[test].astype(np.float32), is_drawn[test]))


def _mean_c2st(name: str, draw: Callable[[Any], Any]) -> float:
    return float(np.mean([_c2st(true, draw(x)) for x, true in (_published(name, i) for i in OBSERVATIONS)]))


def _amortised(name: str) -> Row:
    with tempfile.TemporaryDirectory() as out:
        began = time.process_time()
        chosen = mdn_jax.train(out, preset="accurate", overrides={"data.task": name})["chosen"]
        row = {"task": name, "CPU s": time.process_time() - began, "likelihood's power": chosen["likelihood_power"]}
        row["C2ST"] = _mean_c2st(name, lambda x: mdn_jax.infer(out, x, draws=DRAWS).values[0])
        return row | {"90% coverage": mdn_jax.evaluate(out, overrides={"eval.simulations": 500})["coverage_90"]}


def _in_rounds(name: str) -> Row:
    def draw(x: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            np.savez(file := Path(folder, "observation.npz"), x=x[None])
            keys = {"data.task": name, "rounds.observation": str(file)}
            mdn_jax.train(out := Path(folder, "run"), preset="accurate", overrides=keys)
            return mdn_jax.infer(out, file, draws=DRAWS).values[0]

    return {"task": name, "C2ST": _mean_c2st(name, draw)}


def _peer(name: str, method: str, estimator: str) -> Row:
    data, began = mdn_jax.draw_simulations(mdn_jax.get_task(name), ROWS), time.process_time()
    posterior = train_sbi(data, estimator, 0, method)
    row = {"task": name, "model": f"sbi {VERSION} {method} {estimator}", "CPU s": time.process_time() - began}
    options = {"num_chains": 100, "thin": 2 * len(data.names)} if method == "NLE" else {}
    return row | {"C2ST": _mean_c2st(name, lambda x: sbi_sample(posterior, x, DRAWS, **options))}


def mdn_sbibm() -> list[Row]:
    return [_amortised(name) for name in SBIBM]


def mdn_sbibm_rounds() -> list[Row]:
    return [_in_rounds(name) for name in HARD]


def mdn_sbibm_peers() -> list[Row]:
    return [_peer(name, *kind) for name in ("slcp", "sir") for kind in (("NPE", "nsf"), ("NLE", "maf"))]
