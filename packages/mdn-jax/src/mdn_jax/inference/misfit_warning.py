"""Runs the misfit test on a user's observations, and warns of those that fail it."""

import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from mdn_jax.models.misfit import misfit_p_values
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
    p_values, held_out = misfit_p_values(stats, centred), len(stats["held_out"])
    level = max(LEVEL, 1.5 / (held_out + 1))  # With few simulations, the least possible p-value is warned of.
    failed = [i for i in np.argsort(p_values, kind="stable") if p_values[i] < level]
    if failed and held_out >= LEAST_HELD_OUT:
        named = ", ".join(f"{labels[i]} (p = {p_values[i]:.2g})" for i in failed[:5]) + ", ..." * (len(failed) > 5)
        among = f" These are {len(failed):,} of {len(labels):,}, where chance gives {level * len(labels):.2g}."
        subject = f"the simulator hardly makes anything like observation {named}"
        log.warning("%s, so the posterior there is not to be trusted.%s", subject, among if len(labels) > 1 else "")
    return p_values
