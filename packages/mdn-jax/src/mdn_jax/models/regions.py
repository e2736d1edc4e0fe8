"""The truncated priors from which rounds draw θ (Deistler et al., 2022).

A region is where a Gaussian mixture, fitted to the linked θ of posterior draws, exceeds a threshold. It is a dict with
that `mixture`, the `threshold`, the region's prior `mass`, and the `share` of all simulations that were drawn in it.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from mdn_jax.distributions.fitting import mixture_log_prob

Region = dict[str, Any]


def log_oversampling(regions: Sequence[Region], linked: Array) -> Array:
    """Return the log of the density of all rounds' θ over that of the prior, at linked θ [..., d]."""
    ratio = jnp.asarray(1 - sum(region["share"] for region in regions))  # The first round draws from the prior.
    for region in regions:
        inside = mixture_log_prob(region["mixture"], linked) >= region["threshold"]
        ratio = ratio + jnp.where(inside, region["share"] / region["mass"], 0)
    return jnp.log(ratio)
