"""Increasing maps from a parameter's support to the space of its mixture. They keep draws inside the support."""

import math
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from mdn_jax.data.supports import Support
from mdn_jax.distributions.special import HALF_LOG_2PI, TINY, normal_score, normal_tails
from mdn_jax.runtime.compiling import compiled

EDGE = 2.0**-24  # The least distance from 1 in float32. Points on a bound are moved this far inside.


@dataclass(frozen=True)
class Link:
    """The map for one coordinate: a probit on an interval, a log on a half-line, or none for a native family."""

    support: Support
    family: str

    def contains(self, theta: Array) -> Array:
        inside = (self.support.low <= theta) & (theta <= self.support.high) & jnp.isfinite(theta)
        return inside & (theta == jnp.floor(theta)) if self.support.discrete else inside

    def forward(self, theta: Array) -> tuple[Array, Array]:
        """Return t and log dt/dθ, which are finite for any finite θ."""
        low, high, count = self.support
        zero = jnp.zeros_like(theta)
        if count:
            return jnp.floor(jnp.maximum(theta, 0)), zero
        if math.isfinite(low) and math.isfinite(high):
            below, above = (theta - low) / (high - low), (high - theta) / (high - low)
            if self.family == "beta":
                return jnp.clip(below, TINY, 1 - EDGE), zero - math.log(high - low)
            z = normal_score(*(jnp.where(share > 0, share, EDGE / 4) for share in (below, above)))
            return z, 0.5 * z**2 + HALF_LOG_2PI - math.log(high - low)
        if math.isinf(low) and math.isinf(high):
            return theta, zero
        gap = jnp.maximum(theta - low if math.isfinite(low) else high - theta, TINY)
        if self.family == "gamma":
            return gap, zero
        return jnp.log(gap) * (1 if math.isfinite(low) else -1), -jnp.log(gap)

    def inverse(self, t: Array) -> Array:
        """Return the θ of t."""
        low, high, count = self.support
        if count:
            return t
        if math.isfinite(low) and math.isfinite(high):
            if self.family == "beta":
                t = low + (high - low) * t
            else:
                below, above = normal_tails(t)
                t = jnp.where(t < 0, low + (high - low) * below, high - (high - low) * above)
        elif math.isfinite(low):
            t = low + (t if self.family == "gamma" else jnp.exp(t))
        elif math.isfinite(high):
            t = high - jnp.exp(-t)
        # The result stays strictly inside, however the bounds round.
        inner = [np.nextafter(np.asarray(a, t.dtype), np.asarray(b, t.dtype)) for a, b in ((low, high), (high, low))]
        return jnp.clip(t, TINY if low == 0 else inner[0], -TINY if high == 0 else inner[1])


@dataclass(frozen=True)
class Links:
    """The maps for all coordinates, on arrays [..., d]. Neighbours with equal links are computed together."""

    links: tuple[Link, ...]

    def contains(self, theta: Array) -> Array:
        return jnp.concatenate([link.contains(part) for link, part in self._split(theta)], -1)

    def forward(self, theta: Array) -> tuple[Array, Array]:
        t, log_slopes = zip(*(link.forward(part) for link, part in self._split(theta)), strict=True)
        return jnp.concatenate(t, -1), jnp.concatenate(log_slopes, -1)

    def inverse(self, t: Array) -> Array:
        return jnp.concatenate([link.inverse(part) for link, part in self._split(t)], -1)

    def _split(self, values: Array) -> list[tuple[Link, Array]]:
        starts = [j for j, link in enumerate(self.links) if j == 0 or link != self.links[j - 1]]
        return [(self.links[a], values[..., a:b]) for a, b in zip(starts, [*starts[1:], None], strict=True)]


@partial(compiled, static=(0,))
def linked_theta(links: Links, theta: Array) -> Array:
    """Map θ [..., d] to the space of the mixtures, before any scaling."""
    return links.forward(theta)[0]
