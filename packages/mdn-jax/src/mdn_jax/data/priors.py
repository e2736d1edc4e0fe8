"""Priors that are given as distributions of SciPy or NumPyro, from which the supports and the log density follow."""

import math
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from mdn_jax.data.supports import Categories, Support, parse_supports
from trainkeel.errors import UserError

MAX_OUTCOMES = 16  # A discrete distribution within 0...C − 1 is categorical up to this C, and beyond it a count.


class _Part(Protocol):
    """One distribution, over as many parameters as it has `supports`."""

    supports: list[Support]

    def draw(self, rng: Any, n: int) -> Any:
        """Return n draws, in any shape that holds one after another."""

    def log_prob(self, theta: NDArray[Any]) -> Any:
        """Return the log density of θ [n, k], as [n] or for each parameter as [n, k]."""


def _support(low: float, high: float, discrete: bool, name: str) -> Support:
    if not discrete:
        return Support(float(low), float(high))
    if low < 0:
        raise UserError(f"the prior of {name} has negative whole numbers; shift it, since a count starts at 0")
    if 0 < high < MAX_OUTCOMES:
        return Categories([str(value) for value in range(int(high) + 1)])
    return Support(0, discrete=True)


class _SciPy:
    """A frozen distribution such as `stats.norm(0, 1)`, or one of the newer kind such as `stats.Normal()`."""

    def __init__(self, distribution: Any, name: str) -> None:
        self.distribution = distribution
        if hasattr(distribution, "support"):
            low, high = (np.atleast_1d(bound) for bound in distribution.support())
            if np.isnan(low).any():
                raise UserError(f"the prior of {name} has invalid arguments")
            kinds = type(getattr(distribution, "dist", distribution)).__mro__
            self.discrete = any(kind.__name__ in ("rv_discrete", "DiscreteDistribution") for kind in kinds)
            self.supports = [_support(a, b, self.discrete, name) for a, b in zip(low, high, strict=True)]
        elif type(distribution).__name__.startswith(("multivariate_normal", "multivariate_t")):
            self.discrete, self.supports = False, [Support()] * distribution.dim
        else:
            raise UserError(f"the prior of {name} is a {type(distribution).__name__}; give it as a function instead")

    def __getstate__(self) -> dict[str, Any]:
        """Refuse to go to a worker changed: SciPy 1.17 unpickles every `stats.Normal` as the standard one."""
        point = np.reshape(self.draw(np.random.default_rng(0), 1), (1, -1))
        copy = _SciPy(pickle.loads(pickle.dumps(self.distribution)), "the task")
        if not np.array_equal(copy.log_prob(point), self.log_prob(point)):
            raise UserError("SciPy changes this prior on its way to a worker; name the task as module:factory")
        return vars(self)

    def draw(self, rng: Any, n: int) -> Any:
        if not isinstance(rng, np.random.Generator):
            raise UserError("SciPy's distributions cannot be used with backend=jax; use NumPyro's")
        if not hasattr(self.distribution, "rvs"):
            return self.distribution.sample(n, rng=rng)
        size = (n, len(self.supports)) if hasattr(self.distribution, "support") else n
        return self.distribution.rvs(size=size, random_state=rng)

    def log_prob(self, theta: NDArray[Any]) -> Any:
        return self.distribution.logpmf(theta) if self.discrete else self.distribution.logpdf(theta)


class _NumPyro:
    """A distribution of NumPyro, whose support must be an interval or a range for each coordinate."""

    def __init__(self, distribution: Any, name: str) -> None:
        self.distribution, constraint = distribution, distribution.support
        while hasattr(constraint, "base_constraint"):
            constraint = constraint.base_constraint
        if constraint.event_dim:
            raise UserError(f"the prior of {name} ties its coordinates together, as a simplex does; transform them")
        is_boolean = type(constraint).__name__ == "_Boolean"
        bounds = getattr(constraint, "lower_bound", -math.inf), getattr(constraint, "upper_bound", math.inf)
        bounds = (0, 1) if is_boolean else bounds
        low, high = (np.broadcast_to(bound, distribution.shape()).ravel() for bound in bounds)
        self.supports = [_support(a, b, constraint.is_discrete, name) for a, b in zip(low, high, strict=True)]

    def draw(self, rng: Any, n: int) -> Any:
        import jax

        key = jax.random.key(rng.integers(2**31)) if isinstance(rng, np.random.Generator) else rng
        return self.distribution.sample(key, (n,))

    def log_prob(self, theta: NDArray[Any]) -> Any:
        values = theta.astype(int) if self.supports[0].discrete else theta
        return self.distribution.log_prob(values.reshape(-1, *self.distribution.shape()))


class _Labels:
    """A categorical parameter whose labels are equally likely."""

    def __init__(self, labels: Sequence[str], name: str) -> None:
        self.count, self.supports = len(labels), [*parse_supports([{"categories": labels}], [name])]

    def draw(self, rng: Any, n: int) -> Any:
        if isinstance(rng, np.random.Generator):
            return rng.integers(self.count, size=n)
        import jax

        return jax.random.randint(rng, (n,), 0, self.count)

    def log_prob(self, theta: NDArray[Any]) -> Any:
        return np.full(len(theta), -math.log(self.count))


def _part(entry: Any, name: str) -> _Part:
    if isinstance(entry, list | tuple) and all(isinstance(label, str) for label in entry):
        return _Labels(entry, name)
    if _library(entry) is None or (hasattr(entry, "rvs") and callable(entry)):
        expected = "a distribution of SciPy or NumPyro, such as stats.norm(0, 1), or a list of labels"
        raise UserError(f"the prior of {name} must be {expected}")
    return _SciPy(entry, name) if _library(entry) == "scipy" else _NumPyro(entry, name)


def _library(entry: Any) -> str | None:
    """Name the library that a distribution's class, or a base of it, comes from."""
    modules = {kind.__module__.partition(".")[0] for kind in type(entry).__mro__}
    return next((name for name in ("scipy", "numpyro") if name in modules), None)


def is_declared(prior: Any) -> bool:
    """Say whether a task's prior is given by distributions, and not as a function."""
    return _library(prior) is not None or not callable(prior)


class Prior:
    """Independent distributions, given as one, as a list, or as a mapping from the parameters' names."""

    def __init__(self, declared: Any) -> None:
        entries = declared if isinstance(declared, list | tuple) else [declared]
        named = declared if isinstance(declared, Mapping) else {f"entry {i}": entry for i, entry in enumerate(entries)}
        self.parts = [_part(entry, str(name)) for name, entry in named.items()]
        self.supports = [support for part in self.parts for support in part.supports]
        self.names: tuple[str, ...] = ()
        for name, part in zip(named, self.parts, strict=True) if isinstance(declared, Mapping) else ():
            width = len(part.supports)
            self.names += (str(name),) if width == 1 else tuple(f"{name}_{j}" for j in range(width))

    def __call__(self, rng: Any, n: int | None = None) -> Any:
        """Draw θ [d], or [n, d]. `rng` is a NumPy generator or a JAX key."""
        xp: Any = np
        sources = [rng] * len(self.parts)
        if not isinstance(rng, np.random.Generator):
            import jax

            xp, sources = jax.numpy, list(jax.random.split(rng, len(self.parts)))
        draws = [part.draw(source, n or 1) for part, source in zip(self.parts, sources, strict=True)]
        theta = xp.concatenate([xp.asarray(values, float).reshape(n or 1, -1) for values in draws], 1)
        return theta[0] if n is None else theta

    def log_prob(self, theta: Any) -> NDArray[np.float64]:
        """Return the log density of θ [n, d], as [n]."""
        columns = np.split(np.asarray(theta, float), np.cumsum([len(part.supports) for part in self.parts])[:-1], 1)
        each = [np.reshape(part.log_prob(own), (len(own), -1)) for part, own in zip(self.parts, columns, strict=True)]
        return np.asarray(np.concatenate(each, 1).sum(1), np.float64)
