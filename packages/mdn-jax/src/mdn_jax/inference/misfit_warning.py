"""Runs the misfit test on a user's observations, and warns of those that fail it."""

import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from mdn_jax.models.misfit import Stats, misfit_p_values
from mdn_jax.models.posterior import Posterior

log = logging.getLogger(__name__)
LEVEL = 0.01  # A p-value below this gets a warning.
LEAST_HELD_OUT = 20  # With fewer held-out simulations, the test cannot reach even p = 0.05.


def check_fit(posterior: Posterior, centred: Any, labels: Sequence[str]) -> NDArray[np.float64]:
    """Return each centred observation's p-value, which is NaN if the model has no misfit test."""
    if "misfit" not in posterior.weights:
        log.info("this model was saved without a misfit test; training it again adds one")
        return np.full(len(labels), np.nan)
    stats = jax.device_get(posterior.weights["misfit"])
    p_values = misfit_p_values(stats, centred)
    if words := describe_misfit(stats, p_values, labels):
        log.warning("%s, so the posterior there is not to be trusted", words)
    return p_values


def describe_misfit(stats: Stats, p_values: NDArray[Any], labels: Sequence[str]) -> str | None:
    """Name the observations that fail the test, or return None if all pass."""
    least = 1 / (len(stats["held_out"]) + 1)
    level = max(LEVEL, 1.5 * least)  # With few simulations, the least possible p-value fails.
    failed = [i for i in np.argsort(p_values, kind="stable") if p_values[i] < level]
    if not failed or len(stats["held_out"]) < LEAST_HELD_OUT:
        return None
    notes = {i: ", the least possible" if p_values[i] < 1.5 * least else "" for i in failed[:5]}
    named = [f"{labels[i]} (p = {p_values[i]:.2g}{note})" for i, note in notes.items()]
    words = f"the simulator hardly makes anything like observation {', '.join(named)}"
    if len(labels) > 1:
        words += f"; that is {len(failed):,} of {len(labels):,}, where chance gives {level * len(labels):.2g}"
    return words
