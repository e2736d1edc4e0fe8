"""What lsgm-utils reaches on binarised Fashion-MNIST and on a known density. The runs stay in runs/bench."""

from pathlib import Path

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import lsgm_utils as lsgm
from tools.bench.harness import RUNS, Row, train_afresh

SCORES = ("nelbo", "nll_estimate", "draws", "reconstruction", "kl", "nfe", "frechet_distance")
CLASS_SCORES = ("class_accuracy", "real_class_accuracy", "class_spread", "frechet_distance")
GUIDANCES = (1.0, 1.1, 1.25, 1.5)  # The first that meets the class targets with a margin is chosen, else the closest.
MARGIN = 0.01
SOLVERS = {"dopri5": {}, "unipc": {}, "heun2": {"sampling.steps": 5}}  # The last two take 10 evaluations.


def _trained(out: Path, *words: object) -> Row:
    return train_afresh("lsgm_utils", out, *words)


def _scored(name: str, run: Path, times: Row) -> Row:
    scores = lsgm.evaluate(run)
    return {"model": name, "steps": scores["step"], **times, **{key: scores.get(key) for key in SCORES}}


def _both_stages(preset: str) -> list[Row]:
    vae, prior = RUNS / f"lsgm-{preset}" / "vae", RUNS / f"lsgm-{preset}" / "prior"
    first, second = _trained(vae, "train", "--preset", preset), _trained(prior, "train-prior", "--from", vae)
    return [_scored("stage 1", vae, first), _scored("both stages", prior, {k: first[k] + second[k] for k in first})]


def lsgm_cpu() -> list[Row]:
    first, both = _both_stages("cpu")
    # The baseline is the same backbone as a plain VAE, trained for as long as both stages took. It gets a tenth more
    # steps, because stage 1's time includes starting up.
    steps = round(1.1 * first["steps"] * both["CPU minutes"] / first["CPU minutes"])
    plain = RUNS / "lsgm-cpu" / "plain"
    times = _trained(plain, "train", "--preset", "cpu", f"run.steps={steps}", "kl.max_coeff=1")
    return [first, both, _scored("plain VAE", plain, times)]


def lsgm_conditional() -> list[Row]:
    vae, prior = RUNS / "lsgm-conditional" / "vae", RUNS / "lsgm-conditional" / "prior"
    first = _trained(vae, "train", "--preset", "cpu")
    second = _trained(prior, "train-prior", "--from", vae, "model.conditioning=class")
    return [{"CPU minutes": first["CPU minutes"] + second["CPU minutes"]} | row for row in guided_scores(prior)]


def guided_scores(prior: Path) -> list[Row]:
    """Choose the guidance on the validation images, and compare the solvers with it on the test images."""

    def scored(split: str, guidance: float, solver: str) -> Row:
        # Guidance and the solver leave the likelihood as it is, so it is computed for only a few images.
        keys = {"eval.test_images": 2, "likelihood.draws": 1, "sampling.solver": solver, **SOLVERS[solver]}
        scores = lsgm.evaluate(prior, split=split, guidance=guidance, overrides=keys)
        return {"split": split, "guidance": guidance, "solver": solver, **{key: scores[key] for key in CLASS_SCORES}}

    tried = [scored("validation", guidance, "dopri5") for guidance in GUIDANCES]
    # The distance is left out of the choice: the 1,800 validation images are too few to compare it with its target.
    best = max(tried, key=lambda row: min(row["class_accuracy"], row["class_spread"], 0.85 + MARGIN))
    tested = [scored("test", best["guidance"], solver) for solver in SOLVERS]
    adaptive = tested[0]["frechet_distance"]
    return tried + [row | {"distance over dopri5's": row["frechet_distance"] / adaptive} for row in tested]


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
