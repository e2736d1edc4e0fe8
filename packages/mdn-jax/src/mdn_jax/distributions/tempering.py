"""A density that is known up to a constant, as a correction of one that is easy to draw from.

It is sampled by tempered sequential Monte Carlo (Del Moral et al., 2006), whose particles move by differential
evolution (ter Braak, 2006). Those moves need no gradient, and take their size and direction from the other particles.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from mdn_jax.distributions.density import Density

MIN_PARTICLES = 768  # With a third as many, the shares of the modes are so noisy that intervals cover too little.
KEPT_SHARE = 0.4  # Each stage raises the temperature until the effective sample size falls to this share.
MAX_STAGES, MAX_MOVES = 30, 40
# A stage moves its particles until each has had this many accepted moves on average. The last one must also separate
# the copies that resampling has made.
MOVES_BETWEEN, MOVES_AT_END = 1.5, 5.0
ACCEPTANCE = 0.3  # The size of the moves is tuned towards this share of accepted ones.
JUMPS = 0.1  # This share of the moves takes a whole difference of two particles, which jumps between modes.


class Particles(NamedTuple):
    t: Array  # [N, d]
    log_proposal: Array  # [N]
    log_ratio: Array  # [N]: the unnormalised target's log density, minus the proposal's.


class Reweighted(struct.PyTreeNode):
    """The density proportional to proposal(t)^(1 − power) · exp(log_target(t, observed))^power."""

    proposal: Density
    observed: Any  # What `log_target` needs to know of x.
    power: Array  # [...]
    log_target: Callable[[Array, Any], Array] = struct.field(pytree_node=False)
    log_normaliser: Array | None = None  # [...]. `log_prob` needs it, and `temper` estimates it.

    @property
    def marginals(self) -> None:
        return None

    def log_prob(self, t: Array) -> Array:
        assert self.log_normaliser is not None
        _, log_proposal, log_ratio = self.score(t)
        return log_proposal + log_ratio - self.log_normaliser

    def sample(self, key: Array, n: int) -> Array:
        return self.temper(key, n)[0]

    def temper(self, key: Array, n: int) -> tuple[Array, Array]:
        """Return draws [n, d] for one observation, and an estimate of the log of the normalising constant."""
        density: Reweighted = _without_derivative(self)
        start_key, order_key, key = jax.random.split(key, 3)
        count = max(n, MIN_PARTICLES)

        def stage(state: tuple[Any, ...]) -> tuple[Any, ...]:
            number, beta, log_normaliser, size, particles = state
            resample_key, move_key = jax.random.split(jax.random.fold_in(key, number))
            rise = jnp.where(number < MAX_STAGES, _next_rise(particles.log_ratio, 1 - beta), 1 - beta)
            beta = jnp.where(rise < 1 - beta, beta + rise, 1)
            log_weights = rise * particles.log_ratio
            log_normaliser += jax.nn.logsumexp(log_weights) - jnp.log(count)
            chosen = _resample(resample_key, log_weights)
            particles, size = density._move(move_key, jax.tree.map(lambda a: a[chosen], particles), beta, size)
            return number + 1, beta, log_normaliser, size, particles

        first = density.score(density.proposal.sample(start_key, count))
        zero = jnp.zeros((), first.t.dtype)
        state = 0, zero, zero, zero + 2.38 / (2 * first.t.shape[1]) ** 0.5, first
        _, _, log_normaliser, _, last = jax.lax.while_loop(lambda state: state[1] < 1, stage, state)
        return jax.random.permutation(order_key, last.t)[:n], log_normaliser

    def score(self, t: Array) -> Particles:
        """Evaluate the proposal and the correction at t, [..., d]."""
        log_proposal = self.proposal.log_prob(t)
        log_ratio = self.power * (self.log_target(t, self.observed) - log_proposal)
        return Particles(t, log_proposal, jnp.nan_to_num(log_ratio, nan=-1e30, posinf=-1e30, neginf=-1e30))

    def _move(self, key: Array, particles: Particles, beta: Array, size: Array) -> tuple[Particles, Array]:
        """Apply Metropolis moves that keep proposal · ratio^beta. Return the particles, and the tuned `size`."""
        count, wanted = len(particles.t), jnp.where(beta < 1, MOVES_BETWEEN, MOVES_AT_END)

        def move(state: tuple[Any, ...]) -> tuple[Any, ...]:
            number, moved, size, old = state
            pair_key, uniform_key = jax.random.split(jax.random.fold_in(key, number))
            first, second = old.t[jax.random.randint(pair_key, (2, count), 0, count)]
            spread, kind, chance = jax.random.uniform(uniform_key, (3, count))
            factor = jnp.where(kind < JUMPS, 1, size * 3 ** (2 * spread - 1))
            new = self.score(old.t + factor[:, None] * (first - second))
            gain = new.log_proposal - old.log_proposal + beta * (new.log_ratio - old.log_ratio)
            accepted = jnp.log(chance) < gain
            kept = jax.tree.map(lambda a, b: jnp.where(accepted, a.T, b.T).T, new, old)
            return number + 1, moved + accepted.mean(), size * jnp.exp(2 * (accepted.mean() - ACCEPTANCE)), kept

        state = 0, jnp.zeros_like(size), size, particles
        state = jax.lax.while_loop(lambda state: (state[0] < MAX_MOVES) & (state[1] < wanted), move, state)
        return state[3], state[2]


def _next_rise(log_ratio: Array, most: Array) -> Array:
    """Return the largest rise of the inverse temperature, on a grid up to `most`, that keeps enough particles."""
    rises = most * 0.7 ** jnp.arange(40)
    weights = jax.nn.softmax(rises[:, None] * log_ratio)
    enough = 1 / jnp.square(weights).sum(-1) >= KEPT_SHARE * len(log_ratio)
    return jnp.where(enough, rises, rises[-1]).max()


def _resample(key: Array, log_weights: Array) -> Array:
    """Choose as many particles as there are, by systematic resampling."""
    count, edges = len(log_weights), jnp.cumsum(jax.nn.softmax(log_weights))
    positions = (jnp.arange(count) + jax.random.uniform(key)) / count * edges[-1]
    return jnp.minimum(jnp.searchsorted(edges, positions), count - 1)


@jax.custom_jvp
def _without_derivative(value: Any) -> Any:
    return value


@_without_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError("a posterior that uses a learned likelihood has no derivative in x or in its weights")
