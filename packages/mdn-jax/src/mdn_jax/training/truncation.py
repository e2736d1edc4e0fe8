"""Finds the region that holds an observation's posterior, and draws θ from the prior within it.

The θ are the prior's own draws, kept or rejected. So none can lie outside the prior, even where no support says so.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdn_jax.data.proposals import draw_prior, draws_one_by_one
from mdn_jax.data.tasks import Task
from mdn_jax.distributions.fitting import fit_mixture, mixture_log_prob
from mdn_jax.models.links import Links, linked_theta
from mdn_jax.models.posterior import Posterior
from mdn_jax.models.regions import Region
from mdn_jax.runtime.compiling import compiled
from trainkeel.logs import Progress
from trainkeel.seeding import derive_seed

DRAWS = 8000  # The region is fitted to this many posterior draws.
COMPONENTS = (1, 4, 8, 16)
SLOW_PRIOR = 20  # A prior that gives one θ at a time is asked for this many times fewer.
BLOCK = 50_000  # This many of the prior's draws are tested at once.


def find_region(posterior: Posterior, observation: Any, tail: float, seed: int) -> Region:
    """Return the `mixture` and the `threshold` of a region that holds all but the `tail` of the posterior."""
    rng = np.random.default_rng(seed)
    # Each category has draws of its own, since cutting off an unlikely one would make it seem less likely still.
    named = zip(posterior.names, posterior.supports, strict=True)
    parts = [posterior.given(**{name: label}) for name, own in named for label in own.labels] or [posterior]
    draws = np.concatenate([part.sample(seed + i, observation, DRAWS // len(parts))[0] for i, part in enumerate(parts)])
    linked = np.asarray(linked_theta(posterior.spec.links, draws), np.float64)
    # A discrete value is spread over its step, so that no component collapses onto it.
    discrete = np.array([support.discrete for support in posterior.supports])
    linked += discrete * rng.uniform(-0.5, 0.5, linked.shape)
    mixture = fit_mixture(linked, COMPONENTS, floor=1e-4)
    threshold = np.quantile(compiled(mixture_log_prob)(mixture, linked), tail, method="lower")
    return {"mixture": mixture, "threshold": np.float32(threshold)}


def draw_within(
    task: Task, links: Links, region: Region, n: int, candidates: int, seed: int
) -> tuple[NDArray[np.float64], Region]:
    """Draw n of the prior's θ inside a region, from at most about `candidates` of them.

    Returns:
        The θ, [n, d], and the region with its prior `mass`. If too few fell inside, it is widened until n do.
    """
    fewer = SLOW_PRIOR if draws_one_by_one(task) else 1
    candidates = max(candidates // fewer, n)
    block = min(BLOCK // fewer, candidates)
    kept, scores, threshold = np.empty((0, len(links.links))), np.empty(0, np.float32), region["threshold"]
    log_density = compiled(lambda theta: mixture_log_prob(region["mixture"], links.forward(theta)[0]))
    with Progress("searching the prior", candidates, unit="draws") as progress:
        for number in range(1, math.ceil(candidates / block) + 1):
            thetas = draw_prior(task, block, derive_seed(seed, number))
            kept = np.concatenate([kept, thetas])
            scores = np.concatenate([scores, np.nan_to_num(log_density(thetas), nan=-np.inf)])
            threshold = min(region["threshold"], np.sort(scores)[-n] if len(scores) >= n else -np.inf)
            kept, scores = kept[scores >= threshold], scores[scores >= threshold]
            progress.update(min(number * block, candidates))
            if len(kept) >= n and threshold == region["threshold"]:
                break
    return kept[:n], region | {"threshold": np.float32(threshold), "mass": np.float32(len(kept) / (number * block))}
