"""The trained posterior q(θ | x), in the user's units."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from mdn_jax.data.floats import as_floats
from mdn_jax.data.supports import Support, default_names
from mdn_jax.distributions.copula import Density
from mdn_jax.distributions.special import normal_score
from mdn_jax.models.links import Link, Links
from mdn_jax.models.networks import Networks
from mdn_jax.models.observations import Accepted, Layout, by_name
from mdn_jax.models.scaling import Scaling
from mdn_jax.runtime.compiling import compiled, is_traced
from trainkeel.checkpoints import write_export
from trainkeel.config import to_dict
from trainkeel.errors import UserError
from trainkeel.io import PathLike

PACKAGE, VERSION = "mdn-jax", 1
CHUNK = 4096  # This many draws are made at once, which is few enough for their components to stay in the cache.


class Architecture(Protocol):
    """What a posterior needs of its networks, which are this package's or the original project's."""

    @property
    def families(self) -> tuple[str, ...]: ...

    @property
    def has_log_prob(self) -> bool: ...

    def density(self, weights: dict[str, Any], x: Any) -> Density:
        """Return the density for scaled observations [B, ...]. Every array in it has that leading axis."""


@dataclass(frozen=True)
class Spec:
    """Everything about a posterior except its arrays. Posteriors with equal specs share their compiled code."""

    names: tuple[str, ...]
    supports: tuple[Support, ...]
    layout: Layout
    architecture: Architecture

    @property
    def links(self) -> Links:
        return Links(tuple(map(Link, self.supports, self.architecture.families)))


def describe(spec: Spec) -> dict[str, Any]:
    """Return the metadata that a checkpoint needs, besides the weights, to build the posterior again."""
    architecture = spec.architecture
    info = {"package": PACKAGE, "version": VERSION, "names": list(spec.names), "layout": to_dict(spec.layout)}
    info |= {"supports": [support.plain() for support in spec.supports], "families": list(architecture.families)}
    if isinstance(architecture, Networks):
        return info | {"model": to_dict(architecture.config)}
    return info | {"original": to_dict(architecture)}


def in_parameter_order(theta: Any, names: tuple[str, ...]) -> Any:
    """Match θ's columns by name. A data frame keeps its order if the model's parameters were never named."""
    if names == default_names(len(names)) and hasattr(theta, "iloc") and not set(names) <= set(theta.keys()):
        return theta
    return by_name(theta, names, "theta")


class Posterior(struct.PyTreeNode):
    """A trained posterior q(θ | x). It is a pytree whose methods are pure, so jit, vmap and grad all work on them.

    `x` is [..., p], or for a model of sets or sequences [..., n, p] or `Rows`. Its leading axes broadcast with those
    of θ or u, which are [..., d]. Data frames and mappings are matched by name. Outside a transformation x is checked:
    a NaN raises a `ValueError`, and a value far from the training data gets a warning.
    """

    spec: Spec = struct.field(pytree_node=False)
    weights: dict[str, Any]

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each parameter."""
        return self.spec.names

    @property
    def supports(self) -> tuple[Support, ...]:
        """The support of each parameter."""
        return self.spec.supports

    def sample(self, key: Array, x: Any, n: int) -> Array:
        """Draw parameters. A draw's gradient follows its component, and not the choice of that component.

        Args:
            key: A JAX random key.
            x: The observations, with any leading axes.
            n: The number of draws for each observation.

        Returns:
            Draws inside the support, [..., n, d].

        Raises:
            UserError: If n is below 1, or x does not fit the model.
        """
        if n < 1:
            raise UserError(f"the number of draws must be at least 1, got {n}")
        return jnp.asarray((_sample_many if n > CHUNK else _sample_few)(self, key, self.accept(x).centred, n))

    def log_prob(self, theta: Any, x: Any) -> Array:
        """Evaluate the joint log density, which along a count is a log mass.

        Args:
            theta: The parameters, [..., d].
            x: The observations.

        Returns:
            log q(θ | x), [...]. It is −∞ outside the support.

        Raises:
            NotImplementedError: For a copula over several counts, and for the original project's implicit copula.
        """
        return jnp.asarray(_log_prob(self, self._points(theta), self.accept(x).centred))

    def marginal_log_prob(self, theta: Any, x: Any) -> Array:
        """Evaluate each parameter's marginal log density.

        Args:
            theta: The parameters, [..., d].
            x: The observations.

        Returns:
            log q(θ_j | x), [..., d].
        """
        return jnp.asarray(_marginal_log_prob(self, self._points(theta), self.accept(x).centred))

    def cdf(self, theta: Any, x: Any) -> Array:
        """Evaluate each parameter's marginal CDF.

        Args:
            theta: The parameters, [..., d].
            x: The observations.

        Returns:
            P(θ_j ≤ theta_j | x), [..., d].
        """
        return jnp.asarray(_cdf(self, self._points(theta), self.accept(x).centred))

    def quantile(self, u: Any, x: Any) -> Array:
        """Compute each parameter's marginal quantiles, without sampling.

        Args:
            u: The probabilities, [..., d]. A number, or a last axis of 1, serves every parameter.
            x: The observations.

        Returns:
            The least θ_j whose `cdf` reaches u_j, [..., d].
        """
        u = in_parameter_order(u, self.names)
        if np.shape(u)[-1:] in ((), (1,)):
            u = (jnp.asarray(u) if is_traced(u) else as_floats(u, "u")) * np.ones(len(self.names))
        u = self._points(u, "u")
        return jnp.asarray(_quantile(self, u, 1 - u, self.accept(x).centred))

    def accept(self, x: Any) -> Accepted:
        """Check observations and centre them in float64, before they enter a function of yours under `jit`.

        Args:
            x: The observations.

        Returns:
            A pytree that every method takes in place of x.

        Raises:
            UserError: If x has another shape than the model takes, or a value that is not finite.
        """
        return x if isinstance(x, Accepted) else Accepted(self.spec.layout.accept(x, self.weights["x"]))

    def save(self, folder: PathLike) -> Path:
        """Write the posterior as safetensors and JSON, which `load_model` reads.

        Args:
            folder: The folder to write.

        Returns:
            The folder that was written.
        """
        return write_export(folder, {"model": {"weights": self.weights}}, step=0, info=describe(self.spec))

    def __repr__(self) -> str:
        return f"Posterior({', '.join(self.names)} | x of shape {self.spec.layout.shape})"

    def _points(self, points: Any, name: str = "theta") -> Any:
        points = in_parameter_order(points, self.names)
        points = jnp.asarray(points, float) if is_traced(points) else as_floats(points, name)
        if points.shape[-1:] != (len(self.names),):
            raise UserError(f"expected a last axis of {len(self.names)} ({', '.join(self.names)}), got {points.shape}")
        return points

    def _density(self, x: Any, flat: bool = False) -> Density:
        """Return the density for x, with x's batch axes, or if `flat` with all of them merged into one."""
        layout = self.spec.layout
        density = self.spec.architecture.density(self.weights, layout.scale(x, self.weights["x"]))
        return density if flat else jax.tree.map(lambda a: a.reshape(*layout.batch_shape(x), *a.shape[1:]), density)

    def _forward(self, theta: Array) -> tuple[Array, Array, Array]:
        """Return θ in the space of the mixtures, the log Jacobian, and whether θ is in the support; each [..., d]."""
        linked, link_slope = self.spec.links.forward(jnp.where(jnp.isinf(theta), 0, theta))
        t, scaling_slope = Scaling(**self.weights["theta"]).forward(linked)
        return t, link_slope + scaling_slope, self.spec.links.contains(theta) | jnp.isnan(theta)

    def _inverse(self, t: Array) -> Array:
        return self.spec.links.inverse(Scaling(**self.weights["theta"]).inverse(t))

    def _bounds(self) -> tuple[Array, Array]:
        return jnp.array([s.low for s in self.supports], float), jnp.array([s.high for s in self.supports], float)


def _sample(posterior: Posterior, key: Array, x: Any, n: int) -> Array:
    """Draw n points for each observation, as jobs of at most `CHUNK` draws."""
    density, shape = posterior._density(x, flat=True), posterior.spec.layout.batch_shape(x)
    chunks = math.ceil(n / CHUNK)
    size, count = math.ceil(n / chunks), math.prod(shape) * chunks

    def draw(job: tuple[Array, Array]) -> Array:
        number, job_key = job
        one: Density = jax.tree.map(lambda a: a[number // chunks], density)
        return posterior._inverse(one.sample(job_key, size))

    # The batch size divides the jobs, since a remainder would be compiled a second time.
    together = max((k for k in range(2, min(CHUNK // size, count) + 1) if count % k == 0), default=None)
    draws = jax.lax.map(draw, (jnp.arange(count), jax.random.split(key, count)), batch_size=together)
    return jnp.asarray(draws.reshape(*shape, chunks * size, len(posterior.names))[..., :n, :])


# With all of XLA's optimisations, drawing takes a third of the time and compiling a third more.
_sample_few, _sample_many = compiled(_sample, static=(3,)), jax.jit(_sample, static_argnums=3)


@compiled
def _log_prob(posterior: Posterior, theta: Array, x: Any) -> Array:
    t, log_jacobian, inside = posterior._forward(theta)
    return jnp.where(inside.all(-1), posterior._density(x).log_prob(t) + log_jacobian.sum(-1), -jnp.inf)


@compiled
def _marginal_log_prob(posterior: Posterior, theta: Array, x: Any) -> Array:
    t, log_jacobian, inside = posterior._forward(theta)
    return jnp.where(inside, posterior._density(x).marginals.log_prob(t) + log_jacobian, -jnp.inf)


@compiled
def _cdf(posterior: Posterior, theta: Array, x: Any) -> Array:
    low, high = posterior._bounds()
    counts = np.array([support.discrete for support in posterior.supports])
    within = posterior._density(x).marginals.cdf(posterior._forward(theta)[0])
    return jnp.where(jnp.where(counts, theta < low, theta <= low), 0, jnp.where(theta >= high, 1, within))


@compiled
def _quantile(posterior: Posterior, u: Array, rest: Array, x: Any) -> Array:
    low, high = posterior._bounds()
    within = posterior._inverse(posterior._density(x).marginals.invert(normal_score(u, rest)))
    return jnp.where((u >= 0) & (rest >= 0), jnp.where(u == 0, low, jnp.where(rest == 0, high, within)), jnp.nan)
