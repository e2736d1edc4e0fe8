"""Runs the tests and draws the figures that a config asks for."""

import dataclasses
import logging
from typing import Any

import jax
import numpy as np

from mdn_jax.config import TrainConfig
from mdn_jax.data.rows import take, unwrap_full_rows
from mdn_jax.data.simulations import Simulations
from mdn_jax.data.tasks import Task
from mdn_jax.diagnostics import assess, c2st, plot_corner, plot_coverage, plot_ranks
from mdn_jax.inference.misfit_warning import describe_misfit
from mdn_jax.models.networks import features
from mdn_jax.models.posterior import Posterior, under_its_proposals
from trainkeel.logs import Image

log = logging.getLogger(__name__)
C2ST_OBSERVATIONS, C2ST_DRAWS, C2ST_WIDTH = 5, 2000, 30


def run_diagnostics(
    posterior: Posterior, data: Simulations, origin: str, config: TrainConfig, task: Task | None, plots: bool
) -> tuple[dict[str, Any], dict[str, Image]]:
    """Return the results on `data`, which `origin` names, and with `plots` the three figures."""
    seed, from_rounds = config.run.seed % 2**31, "observation" in posterior.weights
    posterior = under_its_proposals(posterior)
    if len(data) > config.eval.simulations:  # The rows are chosen at random, since a table may be sorted.
        data = data.take(np.sort(np.random.default_rng(seed).permutation(len(data))[: config.eval.simulations]))
    if posterior.spec.layout.rows is None:
        data = dataclasses.replace(data, x=unwrap_full_rows(data.x))
    assessment = assess(posterior, data.theta, data.x, draws=config.eval.draws, seed=seed)
    results = assessment.to_dict() | {"judged_on": origin}
    if from_rounds:
        results["verdict"] += ", in the regions that the rounds have simulated"
        stats = jax.device_get(posterior.weights["misfit"])
        if misfit := describe_misfit(stats, stats["observation_p_value"], ["in rounds.observation"]):
            results["verdict"] += f"; but {misfit}"
        task = None  # Its prior and its exact posterior are not those of these rows.
    if task and task.log_prior:
        results["prior_log_density"] = float(np.mean(task.log_prior(data.theta)))
    if config.eval.c2st:
        results |= _classifier_test(posterior, data, task, seed)
    log.info("verdict: %s", results["verdict"])
    if not plots:
        return results, {}
    draws = posterior.sample(jax.random.key(seed), take(data.x, 0), 10 * config.eval.draws)
    title = "The posterior for one held-out simulation; orange marks its true parameters"
    corner = plot_corner(draws, posterior.names, data.theta[0], title)
    figures = {"corner": corner, "coverage": plot_coverage(assessment), "ranks": plot_ranks(assessment)}
    return results, {name: Image(figure) for name, figure in figures.items()}


def _classifier_test(posterior: Posterior, data: Simulations, task: Task | None, seed: int) -> dict[str, Any]:
    """Run C2ST against the task's exact posterior if it has one, and otherwise against simulated pairs."""
    key, rng = jax.random.key(seed), np.random.default_rng(seed)
    if task and task.reference:
        x = take(data.x, slice(C2ST_OBSERVATIONS))
        draws = np.asarray(posterior.sample(key, x, C2ST_DRAWS))
        scores = [c2st(task.reference(rng, take(x, i), C2ST_DRAWS), ours, seed=seed) for i, ours in enumerate(draws)]
        return {"c2st": float(np.mean(scores)), "c2st_against": "exact draws"}
    # The classifier must tell true pairs (θ*, x) of one half from pairs (draw, x) of the other half.
    data = data.take(rng.permutation(len(data)))  # The halves of a sorted table would differ.
    x, half = posterior.accept(data.x), len(data) // 2
    inputs = np.asarray(features(posterior.spec.layout.scale(x.centred, posterior.weights["x"])))
    if inputs.shape[1] > C2ST_WIDTH:  # The classifier grows with the width, so keep the principal components.
        inputs = inputs @ np.linalg.svd(inputs - inputs.mean(0), full_matrices=False)[2][:C2ST_WIDTH].T
    true, drawn = (np.hstack([theta, inputs]) for theta in (data.theta, posterior.sample(key, x, 1)[:, 0]))
    return {"c2st": c2st(true[:half], drawn[half:], seed=seed), "c2st_against": "simulated pairs"}
