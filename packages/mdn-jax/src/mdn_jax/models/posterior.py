"""The trained posterior q(θ | x), in the user's units."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from mdn_jax.data.floats import as_floats
from mdn_jax.data.supports import Support
from mdn_jax.distributions.density import Density, for_each
from mdn_jax.distributions.marginals import Marginals, estimate_marginals
from mdn_jax.distributions.mixed_mixture import restrict
from mdn_jax.distributions.special import normal_score
from mdn_jax.distributions.tempering import Reweighted
from mdn_jax.models.ensemble import Ensemble
from mdn_jax.models.observations import Accepted
from mdn_jax.models.scaling import Scaling
from mdn_jax.models.spec import Spec, describe, in_parameter_order
from mdn_jax.runtime.compiling import compiled, is_traced
from trainkeel.checkpoints import write_export
from trainkeel.errors import UserError, suggestion
from trainkeel.io import PathLike

CHUNK = 4096  # This many draws are made at once, which is few enough for their components to stay in the cache.
ESTIMATE = 4000  # What a model cannot give in closed form is estimated from this many draws, with a fixed key.


class Solved(NamedTuple):
    """The posterior for some observations, in the space of the mixtures."""

    density: Density
    marginals: Marginals
    draws: Any  # [..., n, d], if any were asked for.


class Posterior(struct.PyTreeNode):
    """A trained posterior q(θ | x). It is a pytree whose methods are pure, so jit, vmap and grad all work on them.

    `x` is [..., p], or for a model of sets or sequences [..., n, p] or `Rows`. Its leading axes broadcast with those
    of θ or u, which are [..., d]. Data frames and mappings are matched by name. Outside a transformation x is checked:
    a NaN raises a `ValueError` unless training allowed missing cells, and a value far from the training data gets a
    warning.

    A mixture gives everything in closed form. For a flow or a learned likelihood, the marginals (`marginal_log_prob`,
    `cdf` and `quantile`) are estimated from 4,000 draws, and so is the likelihood's normalising constant in `log_prob`.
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

    def sample(self, key: Array | int, x: Any, n: int) -> Array:
        """Draw parameters. A draw's gradient follows its component, and not the choice of that component.

        Args:
            key: A JAX random key, or an integer seed.
            x: The observations, with any leading axes.
            n: The number of draws for each observation.

        Returns:
            Draws inside the support, [..., n, d].

        Raises:
            UserError: If n is below 1, or x does not fit the model.
        """
        if n < 1:
            raise UserError(f"the number of draws must be at least 1, got {n}")
        if not isinstance(key, int | np.ndarray | np.integer | Array):
            raise UserError(f"sample takes a seed or a JAX key, x, and the number of draws; got {key!r:.40} first")
        key = jax.random.key(key % 2**31) if isinstance(key, int | np.integer) else key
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
        """Compute each parameter's marginal quantiles.

        Args:
            u: The probabilities, [..., d]. A number, or a last axis of 1, serves every parameter.
            x: The observations.

        Returns:
            The least θ_j whose `cdf` reaches u_j, [..., d].
        """
        u = in_parameter_order(u, self.spec)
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
            UserError: If x has another shape than the model takes, or a value that is not finite, or if the model
                was trained in rounds for another observation.
        """
        if isinstance(x, Accepted):
            return x
        centred = self.spec.layout.accept(x, self.weights["x"])
        if "observation" in self.weights and not is_traced(centred, self.weights):
            self._refuse_other_observations(centred)
        return Accepted(centred)

    def given(self, **categories: str | int) -> "Posterior":
        """Condition on categorical parameters, as for the posterior within one of several models.

        Args:
            **categories: A label for each parameter that is to be fixed, such as `model="erlang"`.

        Returns:
            The conditional posterior, whose draws all have those categories.

        Raises:
            UserError: If a name is not that of a categorical parameter, or a label is unknown or was ruled out before.
        """
        labels = {name: support.labels for name, support in zip(self.names, self.supports, strict=True)}
        categorical = [name for name in self.names if labels[name]]
        for name, label in categories.items():
            if name not in labels:
                raise UserError(f"there is no parameter {name} to condition on; {suggestion(name, self.names)}")
            if name not in categorical:
                raise UserError(f"{name} is not a categorical parameter; declare its support as {{categories: [a, b]}}")
            if str(label) not in labels[name]:
                raise UserError(f"{name} has no category {label}; {suggestion(str(label), labels[name])}")
        if not categories:
            return self
        networks: Any = self.spec.architecture
        networks = next(iter(networks.members.values())) if isinstance(networks, Ensemble) else networks
        kept = np.asarray(self.weights.get("given", True))  # It says which components stand for the categories.
        for name, label in categories.items():
            kept = kept & (networks.component_classes[categorical.index(name)] == labels[name].index(str(label)))
        if not kept.any():
            raise UserError(f"this posterior is already within another category of {', '.join(categories)}")
        return self.replace(weights=self.weights | {"given": kept})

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
        points = in_parameter_order(points, self.spec)
        points = jnp.asarray(points, float) if is_traced(points) else as_floats(points, name)
        if points.shape[-1:] != (len(self.names),):
            raise UserError(f"expected a last axis of {len(self.names)} ({', '.join(self.names)}), got {points.shape}")
        return points

    def _refuse_other_observations(self, centred: Any) -> None:
        own, given = np.asarray(self.weights["observation"]), self.spec.layout.columns(centred)
        stats = jax.device_get(self.weights["x"])
        units = np.where(stats.get("knee", 0) > 0, np.abs(own), stats["scaling"]["scale"])
        rounding = np.nan_to_num(1e-3 * units + 1e-5 * np.abs(own))
        same_size = len(given) == len(own) * math.prod(self.spec.layout.batch_shape(centred))
        if not (same_size and np.allclose(given.reshape(-1, *own.shape), own, 0, rounding, equal_nan=True)):
            advice = "train without rounds.observation for a model that serves any"
            raise UserError(f"this model was trained in rounds, and holds for its own observation only; {advice}")

    def _density(self, x: Any) -> Density:
        """Return the density for a centred x, with all of x's batch axes merged into one."""
        architecture = self.spec.architecture
        density = architecture.density(self.weights, self.spec.layout.scale(x, self.weights["x"]))
        if "given" in self.weights:
            return restrict(density, self.weights["given"])[0]
        if isinstance(architecture, Ensemble) and "likelihood" in self.weights:
            return architecture.reweight(self.weights, density, x)
        return density

    def _solve(self, x: Any, key: Array | None = None, n: int = ESTIMATE) -> Solved:
        """Return what the methods need for a centred x, with x's batch axes. Given a `key`, that includes n draws."""
        density = self._density(x)
        marginals, draws = density.marginals, None
        if marginals is None or key is not None:
            key = jax.random.key(0) if key is None else key
            if isinstance(density, Reweighted):
                draws, log_normalisers = for_each(density, key, lambda one, key: one.temper(key, n))
                density = density.replace(log_normaliser=log_normalisers[:, 0])
            else:
                draws = for_each(density, key, lambda one, key: one.sample(key, n), together=CHUNK // n)
            draws = draws[:, 0]
            marginals = estimate_marginals(draws) if marginals is None else marginals
        shape = self.spec.layout.batch_shape(x)
        return Solved(*jax.tree.map(lambda a: a.reshape((*shape, *a.shape[1:])), (density, marginals, draws)))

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
    density, chunks = posterior._density(x), math.ceil(n / CHUNK)
    size = math.ceil(n / chunks)
    together = 1 if isinstance(density, Reweighted) else CHUNK // size  # Vectorised samplers all wait for the slowest.
    draws = for_each(density, key, lambda one, key: posterior._inverse(one.sample(key, size)), chunks, together)
    shape = posterior.spec.layout.batch_shape(x)
    return jnp.asarray(draws.reshape(*shape, chunks * size, len(posterior.names))[..., :n, :])


# With all of XLA's optimisations, drawing takes a third of the time and compiling a third more.
_sample_few, _sample_many = compiled(_sample, static=(3,)), compiled(_sample, static=(3,), quick=False)


@compiled
def _log_prob(posterior: Posterior, theta: Array, x: Any) -> Array:
    t, log_jacobian, inside = posterior._forward(theta)
    return jnp.where(inside.all(-1), posterior._solve(x).density.log_prob(t) + log_jacobian.sum(-1), -jnp.inf)


@compiled
def _marginal_log_prob(posterior: Posterior, theta: Array, x: Any) -> Array:
    t, log_jacobian, inside = posterior._forward(theta)
    return jnp.where(inside, posterior._solve(x).marginals.log_prob(t) + log_jacobian, -jnp.inf)


@compiled
def _cdf(posterior: Posterior, theta: Array, x: Any) -> Array:
    low, high = posterior._bounds()
    counts = np.array([support.discrete for support in posterior.supports])
    within = posterior._solve(x).marginals.cdf(posterior._forward(theta)[0])
    return jnp.where(jnp.where(counts, theta < low, theta <= low), 0, jnp.where(theta >= high, 1, within))


@compiled
def _quantile(posterior: Posterior, u: Array, rest: Array, x: Any) -> Array:
    low, high = posterior._bounds()
    within = posterior._inverse(posterior._solve(x).marginals.invert(normal_score(u, rest)))
    return jnp.where((u >= 0) & (rest >= 0), jnp.where(u == 0, low, jnp.where(rest == 0, high, within)), jnp.nan)


def score_draws(posterior: Posterior, key: Array, x: Any, n: int, theta: Array) -> dict[str, Array]:
    """Draw for B centred observations and score the draws, with one run of any sampler.

    Returns:
        The `samples` [B, n, d], the `marginal` log densities [B, m, d] of theta [m, B, d], and if the model has a joint
        density the `log_prob` [B, 1 + n] of theta[0] and the draws.
    """
    solved = posterior._solve(x, key, n)
    samples = posterior._inverse(solved.draws)
    t, log_jacobian, inside = posterior._forward(theta)
    marginal = jnp.where(inside, solved.marginals.log_prob(t) + log_jacobian, -jnp.inf)
    found = {"samples": samples, "marginal": marginal.swapaxes(0, 1)}
    if posterior.spec.architecture.has_log_prob:
        t, log_jacobian, inside = posterior._forward(jnp.concatenate([theta[:1], samples.swapaxes(0, 1)]))
        found["log_prob"] = jnp.where(inside.all(-1), solved.density.log_prob(t) + log_jacobian.sum(-1), -jnp.inf).T
    return found


def under_its_proposals(posterior: Posterior) -> Posterior:
    """Return a model from rounds as the posterior of any x, whose prior is the rounds' θ. That can be tested."""
    weights = dict(posterior.weights)
    if weights.pop("observation", None) is not None:
        weights["proposal"] = weights.pop("regions")
    return posterior.replace(weights=weights)
