"""Small samples of mdn-jax's model version 2, and of its rounds.

`python -m tests.formats.posterior_samples tests/data/formats/mdn-jax-vN.zip` freezes a new set.
"""

import json
import shutil
from pathlib import Path

import numpy as np

import mdn_jax
from tests.formats.freezing import freeze

SMALL = {"model.flow": {"layers": 2, "width": 8}, "model.likelihood": {"hidden": [16, 16], "components": [1]}}
# For each model, an observation and some θ.
POINTS = {
    "rounds": ([0.1, 0.2], [[0.1, 0.3], [-0.3, -0.1]]),
    "likelihood": ([1.5, 1.4, 2], [[1.2], [-1.0], [0.3]]),
    "categorical": ([0.5, np.nan], [[0, 2, 0.4], [1, 0, -0.2]]),
}


def write():
    """Into the current folder."""
    rng = np.random.default_rng(0)
    np.savez("seen.npz", x=[POINTS["rounds"][0]])
    keys = {"model.ensemble": ["joint", "flow"], "rounds": {"observation": "seen.npz", "count": 2}}
    mdn_jax.train("rounds", preset="tiny", overrides=SMALL | keys | {"run.steps": 2, "run.keep": 1})
    for path in [*Path().rglob("report.html"), *Path().rglob("media"), *Path().rglob("tensorboard")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in Path().rglob("config.yaml"):
        path.unlink()

    theta = rng.normal(size=2000)
    x = np.stack([rng.normal(theta**2, 0.3), rng.lognormal(theta**2, 0.2), rng.poisson(1 + theta**2)], 1)
    keys = {"model.ensemble": ["joint", "likelihood"], "model.components": 1, "optimizer.updates": 20}
    posterior = mdn_jax.fit(theta, x, preset="tiny", overrides=SMALL | keys)
    assert "likelihood" in posterior.weights and "knee" in posterior.weights["x"]
    posterior.save("likelihood")

    theta = np.stack([rng.integers(2, size=400), rng.poisson(2, 400), rng.normal(size=400)], 1)
    support = [{"categories": ["a", "b"]}, "count", "real"]
    mdn_jax.fit(theta, rng.normal(theta[:, :2]), support=support, missing=0.2, preset="tiny").save("categorical")
    Path("outputs.json").write_text(json.dumps({name: outputs(name, name) for name in POINTS}))


def outputs(name, path):
    """The log densities up to a constant, which for a likelihood is estimated, and the misfit test's p-value."""
    posterior, (x, theta) = mdn_jax.load_model(path), POINTS[name]
    differences = np.diff(posterior.log_prob(theta, x)).tolist()
    return [*differences, float(mdn_jax.infer(posterior, x, draws=1).misfit_p_value[0])]


if __name__ == "__main__":
    freeze(write)
