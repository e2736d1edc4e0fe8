"""A learned likelihood q(x | θ): a mixture whose every mean, scale, coupling and tail depends on θ.

A component regresses each column on the few before it. Its continuous columns have Student's tails, so the rows that
the network fits badly do not dominate training. A column of whole numbers gets the mass of its bin, so counts and
binary outcomes are modelled as what they are. In shapes, p is the number of columns that are modelled.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from mdn_jax.data.supports import Support
from mdn_jax.distributions.special import HALF_LOG_2PI, TINY, normal_tails
from mdn_jax.models.networks import MAX_LOG_SCALE, Network, Networks, Weights, linear_prediction
from mdn_jax.models.scaling import Scaling

MAX_COUPLINGS = 200  # A component has at most about this many, which limits how far back a column looks.
OPEN = 1e4  # The width of the lowest and the highest bin.


class Observed(NamedTuple):
    """The modelled columns of x after their transforms. Each field is [..., p]."""

    value: Any
    below: Any  # For whole numbers, how far the bin reaches below and above the value.
    above: Any


def observe(stats: Weights, columns: Array) -> Observed:
    """Transform the modelled columns of a centred x, [..., p], with the statistics that training has fitted."""

    def scaled(values: Array) -> Array:
        return Scaling(**stats["scaling"]).forward(straighten(stats, values))[0]

    columns = jnp.where(stats["whole"] > 0, jnp.clip(columns, stats["least"], stats["most"]), columns)
    value = scaled(columns)
    below = jnp.where(columns <= stats["least"], OPEN, value - scaled(columns - 0.5))
    above = jnp.where(columns >= stats["most"], OPEN, scaled(columns + 0.5) - value)
    return Observed(value, below, above)


def straighten(stats: Weights, columns: Any) -> Array:
    """Take the log of positive columns and the root of counts, which makes their noise more even."""
    logs, roots = jnp.log(jnp.maximum(columns, TINY)), jnp.sqrt(jnp.maximum(columns + 0.5, 0))
    return jnp.where(stats["log"] > 0, logs, jnp.where(stats["root"] > 0, roots, columns))


def unbend(supports: tuple[Support, ...], linked: Any) -> Array:
    """Undo the probit of the parameters on an interval, since x tends to be simpler in θ itself. Logs stay."""
    bounded = np.array([np.isfinite(support.high - support.low) for support in supports])
    return jnp.where(bounded, normal_tails(linked)[0], linked)


@dataclass(frozen=True, eq=False, kw_only=True)
class LikelihoodNetworks(Networks):
    """A mixture with the roles exchanged: its input is the scaled θ, and its points are `Observed`."""

    columns: tuple[int, ...]  # The columns of the flattened x that it models.
    whole: tuple[bool, ...]  # Whether each of them holds whole numbers.

    @property
    def lags(self) -> int:
        """The number of earlier columns on which a column depends directly."""
        return min(len(self.columns) - 1, max(MAX_COUPLINGS // len(self.columns), 1))

    def network(self, part: str) -> Network:
        p = len(self.columns)
        couplings = [("couplings", self.lags * p)] if self.lags else []
        heads = ("logits", 1), ("tails", 2), ("means", p), ("log_precisions", p), *couplings
        return Network(self.config.hidden, None, heads, self.config.components or 1, linear=p)

    def inputs(self, x: Array, gate: Array | None = None) -> Array:
        return x

    def first_log_prob(self, weights: Weights, x: Array, t: Any) -> Array:
        """Return the log likelihood, [B], of `Observed` t given the scaled parameters x, [B, d]."""
        base, p, whole = weights["base"], len(self.columns), np.array(self.whole)
        # The batch becomes the last axis, over which XLA vectorises. Each head is then [rows, K, B].
        heads = {name: head.transpose(1, 2, 0) for name, head in self._heads("first", weights, x).items()}
        scale = jnp.linalg.norm(base["factor"], axis=1)
        residual = t._replace(value=t.value - linear_prediction(base, x))
        value, below, above = ((field / scale).T[:, None] for field in residual)
        log_precision = jnp.clip(heads["log_precisions"], -MAX_LOG_SCALE, MAX_LOG_SCALE)
        precision = jnp.exp(log_precision)
        z = (value - heads["means"] - heads["linear"]) * precision
        if self.lags:
            padded = jnp.pad(z, [(self.lags, 0), (0, 0), (0, 0)])
            earlier = jnp.concatenate([padded[lag : lag + p] for lag in range(self.lags)])
            z += (heads["couplings"] * earlier).reshape(self.lags, *z.shape).sum(0)
        total = jax.nn.log_softmax(heads["logits"][0] + base["logit_offsets"][:, None], 0)
        if whole.any():
            rows = slice(None) if whole.all() else whole
            below, above = (below * precision)[rows], (above * precision)[rows]
            total += _log_bin_mass(z[rows], below, above, heads["tails"][1]).sum(0)
        if not whole.all():
            continuous = ~whole[:, None, None]
            total += jnp.where(continuous, log_precision - jnp.log(scale)[:, None, None], 0).sum(0)
            total += _log_student(jnp.where(continuous, z**2, 0).sum(0), heads["tails"][0], int((~whole).sum()))
        return jax.nn.logsumexp(total, 0)


def _log_student(square: Array, tail: Array, p: int) -> Array:
    """Return the log density of a standard Student's t in p dimensions, at a point of this squared norm."""
    half = 1 + 300 * jax.nn.sigmoid(tail - 3)  # Half of the degrees of freedom, which start at 30.
    constant = gammaln(half + p / 2) - gammaln(half) - p / 2 * jnp.log(half) - p * HALF_LOG_2PI
    return constant - (half + p / 2) * jnp.log1p(square / (2 * half))


def _log_bin_mass(z: Array, below: Array, above: Array, tail: Array) -> Array:
    """Return the log of the mass from z − below to z + above, under the CDF sigmoid(z + c z³).

    With c = 0 that is the logistic distribution, and with c = 0.017 it is within 2e-4 of a normal one. Its mass is
    several times quicker to compute than the normal's, and does not cancel in a thin bin.
    """
    c = 0.03 * jax.nn.sigmoid(-tail)
    below, above = jnp.minimum(below, OPEN), jnp.minimum(above, OPEN)
    low, high = z - below, z + above
    width = (below + above) * (1 + c * (low**2 + low * high + high**2))
    ends = jax.nn.log_sigmoid(high + c * high**3) + jax.nn.log_sigmoid(-low - c * low**3)
    return ends + jnp.log(-jnp.expm1(-jnp.maximum(width, 1e-12)))
