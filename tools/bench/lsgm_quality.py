"""What lsgm-utils reaches on binarised Fashion-MNIST and on a known density. The runs stay in runs/bench."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import lsgm_utils as lsgm
from tools.bench.harness import Row

RUNS = Path("runs/bench")
SCORES = ("nelbo", "nll_estimate", "draws", "reconstruction", "kl", "nfe", "frechet_distance")


def _trained(out: Path, *words: object) -> Row:
    """Run one training command afresh; the time is from its start to its exit."""
    shutil.rmtree(out, ignore_errors=True)
    command, began = [sys.executable, "-m", "lsgm_utils", *map(str, words), "--out", str(out)], os.times()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    end = os.times()
    cpu = end.children_user + end.children_system - began.children_user - began.children_system
    return {"minutes": (end.elapsed - began.elapsed) / 60, "CPU minutes": cpu / 60}


def _scored(name: str, run: Path, times: Row) -> Row:
    scores = lsgm.evaluate(run)
    return {"model": name, "steps": scores["step"], **times, **{key: scores.get(key) for key in SCORES}}


def _both_stages(preset: str) -> list[Row]:
    vae, prior = RUNS / f"lsgm-{preset}" / "vae", RUNS / f"lsgm-{preset}" / "prior"
    first, second = _trained(vae, "train", "--preset", preset), _trained(prior, "train-prior", "--from", vae)
    return [_scored("stage 1", vae, first), _scored("both stages", prior, {k: first[k] + second[k] for k in first})]


def lsgm_cpu() -> list[Row]:
    first, both = _both_stages("cpu")
    # The same backbone, on its own bound throughout, for as long as both stages took. The tenth more makes up for
    # the start-up time in stage 1's figure.
    steps, plain = round(1.1 * first["steps"] * both["CPU minutes"] / first["CPU minutes"]), RUNS / "lsgm-cpu" / "plain"
    times = _trained(plain, "train", "--preset", "cpu", f"run.steps={steps}", "kl.max_coeff=1")
    return [first, both, _scored("plain VAE", plain, times)]


def lsgm_nvae() -> list[Row]:
    return _both_stages("cpu-nvae")


def lsgm_mixture() -> list[Row]:
    weights, means, variances = [0.5, 0.3, 0.2], np.array([[-0.3, 1.6], [1.2, -3.2], [-2.3, -0.2]]), [0.12, 0.09, 0.29]
    rng = np.random.default_rng(0)
    parts = rng.choice(3, 60_000, p=weights)
    points = means[parts] + np.sqrt(variances)[parts, None] * rng.standard_normal((len(parts), 2))
    train, test, run = points[:50_000], points[50_000:], RUNS / "lsgm-mixture"
    densities = [multivariate_normal(mean, var).logpdf(test) for mean, var in zip(means, variances, strict=True)]
    exact = -float(logsumexp(densities, axis=0, b=np.array(weights)[:, None]).mean())
    run.mkdir(parents=True, exist_ok=True)
    np.save(run / "points.npy", train)
    times = _trained(
        run / "prior", "train-prior", "--from", run / "points.npy", "--preset", "cpu", "model.num_channels=64"
    )
    scores = lsgm.evaluate(run / "prior", data=test, overrides=["likelihood.trace=exact", "likelihood.tol=1e-5"])
    return [{**times, "latent_nll": scores["latent_nll"], "true": exact, "difference": scores["latent_nll"] - exact}]
