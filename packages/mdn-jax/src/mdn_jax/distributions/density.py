"""What every model's distribution offers, the weighted mixture of several, and a loop over observations."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from mdn_jax.distributions.marginals import Marginals


class Density(Protocol):
    """The distribution that a model gives for an observation. It is a pytree whose arrays share x's batch axes."""

    @property
    def marginals(self) -> Marginals | None:
        """The marginals in closed form, or None if they have to be estimated from draws."""

    def log_prob(self, t: Array, /) -> Array: ...

    def sample(self, key: Array, n: int) -> Array:
        """Return draws [n, d] for one observation."""


class Stack(struct.PyTreeNode):
    """The weighted mixture of M densities, as in stacking (Yao et al., 2018)."""

    log_weights: Array  # [..., M], normalised.
    members: tuple[Density, ...]

    @property
    def marginals(self) -> Marginals | None:
        parts = [found for member in self.members if (found := member.marginals) is not None]
        if len(parts) < len(self.members):
            return None
        log_weights = [part.log_weights + self.log_weights[..., m, None, None] for m, part in enumerate(parts)]
        fields = log_weights, [part.a for part in parts], [part.b for part in parts]
        return Marginals(parts[0].families, *(jnp.concatenate(field, -1) for field in fields))

    def log_prob(self, t: Array) -> Array:
        each = jnp.stack([member.log_prob(t) for member in self.members], -1)
        return jax.nn.logsumexp(self.log_weights + each, -1)

    def sample(self, key: Array, n: int) -> Array:
        pick, *keys = jax.random.split(key, len(self.members) + 1)
        draws = jnp.stack([member.sample(own, n) for member, own in zip(self.members, keys, strict=True)])
        return draws[jax.random.categorical(pick, self.log_weights, shape=(n,)), jnp.arange(n)]


def for_each(density: Any, key: Array, work: Callable[[Any, Array], Any], chunks: int = 1, together: int = 1) -> Any:
    """Call `work` `chunks` times on the density of each of B observations, and stack its results to [B, chunks, ...].

    Up to `together` calls are vectorised.
    """
    count = len(jax.tree.leaves(density)[0]) * chunks

    def run(job: tuple[Array, Array]) -> Any:
        number, job_key = job
        return work(jax.tree.map(lambda a: a[number // chunks], density), job_key)

    # The batch size divides the jobs, since a remainder would be compiled a second time.
    size = max((k for k in range(2, min(together, count) + 1) if count % k == 0), default=None)
    results = jax.lax.map(run, (jnp.arange(count), jax.random.split(key, count)), batch_size=size)
    return jax.tree.map(lambda a: a.reshape(count // chunks, chunks, *a.shape[1:]), results)
