"""The built-in tasks: three from sbibm (Lueckmann et al., 2021), the original project's two, and two with rows."""

import math
from typing import Any

import numpy as np
from numpy.random import Generator

from mdn_jax.data.rows import Rows
from mdn_jax.data.tasks import Task
from trainkeel.commands import call_factory, is_factory
from trainkeel.errors import UserError, suggestion


def _uniform(d: int, half_width: float) -> dict[str, Any]:
    """Return the `Task` arguments for a uniform prior on a box around the origin."""
    return {
        "prior": lambda rng, n: rng.uniform(-half_width, half_width, (n, d)),
        "support": [(-half_width, half_width)] * d,
        "log_prior": lambda theta: np.full(len(theta), -d * math.log(2 * half_width)),
        "batched": True,
    }


def _normal(d: int, variance: float) -> dict[str, Any]:
    """Return the `Task` arguments for an isotropic normal prior."""
    return {
        "prior": lambda rng, n: rng.normal(0, math.sqrt(variance), (n, d)),
        "log_prior": lambda theta: -0.5 * (theta**2 / variance + math.log(2 * math.pi * variance)).sum(-1),
        "batched": True,
    }


def _arc(rng: Generator, n: int) -> tuple[Any, Any]:
    """Draw the two coordinates of n points on a noisy half circle."""
    angle = rng.uniform(-np.pi / 2, np.pi / 2, n)
    radius = rng.normal(0.1, 0.01, n)
    return radius * np.cos(angle) + 0.25, radius * np.sin(angle)


def two_moons() -> Task:
    """Return the task with two parameters whose posterior is two thin crescents."""

    def simulator(rng: Generator, theta: Any) -> Any:
        u, v = _arc(rng, len(theta))
        first, second = theta.T / math.sqrt(2)
        return np.stack([u - np.abs(first + second), v + second - first], -1)

    def reference(rng: Generator, x: Any, n: int) -> Any:
        found = np.empty((0, 2))
        for _ in range(1000):
            u, v = _arc(rng, 10 * n)
            along, across = (u - x[0]) * rng.choice([-1, 1], 10 * n), x[1] - v
            theta = np.stack([along - across, along + across], -1) / math.sqrt(2)
            found = np.concatenate([found, theta[(u >= x[0]) & (np.abs(theta) < 1).all(-1)]])
            if len(found) >= n:
                return found[:n]
        raise UserError(f"two_moons can hardly produce x = {x}")

    return Task(simulator=simulator, reference=reference, **_uniform(2, 1))


def gaussian_linear(d: int = 10) -> Task:
    """Return the task that observes d normal parameters through normal noise."""
    return Task(
        simulator=lambda rng, theta: rng.normal(theta, math.sqrt(0.1)),
        reference=lambda rng, x, n: rng.normal(x / 2, math.sqrt(0.05), (n, d)),
        **_normal(d, 0.1),
    )


def slcp() -> Task:
    """Return the task with a simple likelihood and a complex posterior: four points from a bivariate normal."""

    def simulator(rng: Generator, theta: Any) -> Any:
        covariance = np.empty((len(theta), 2, 2))
        covariance[:, [0, 1], [0, 1]] = theta[:, 2:4] ** 4 + 1e-6
        covariance[:, 0, 1] = covariance[:, 1, 0] = np.tanh(theta[:, 4]) * (theta[:, 2] * theta[:, 3]) ** 2
        noise = rng.normal(size=(len(theta), 4, 2)) @ np.linalg.cholesky(covariance).swapaxes(1, 2)
        return (theta[:, None, :2] + noise).reshape(-1, 8)

    return Task(simulator=simulator, **_uniform(5, 3))


def mixed() -> Task:
    """Return the task with a real, a positive and a unit parameter, and one observed number."""

    def prior(rng: Generator, n: int) -> Any:
        return np.stack([rng.normal(size=n), rng.gamma(1, size=n), rng.beta(2, 3, n)], -1)

    def simulator(rng: Generator, theta: Any) -> Any:
        return rng.binomial(20, theta[:, 2]) + rng.normal(theta[:, 0], np.sqrt(theta[:, 1]))

    return Task(prior, simulator, ("shift", "variance", "probability"), ("real", "positive", "unit"), batched=True)


def count() -> Task:
    """Return the task with a count among its three parameters, and one observed number."""

    def prior(rng: Generator, n: int) -> Any:
        p = rng.beta(2, 2, n)
        return np.stack([p, rng.negative_binomial(3, p), rng.gamma(1, 1 / (10 * p))], -1)

    def simulator(rng: Generator, theta: Any) -> Any:
        return rng.binomial(theta[:, 1].astype(int), theta[:, 0]) + rng.normal(0, np.sqrt(theta[:, 2]))

    return Task(prior, simulator, ("probability", "trials", "variance"), ("unit", "count", "positive"), batched=True)


def gaussian_set(rows: int = 20) -> Task:
    """Return the task with θ ~ N(0, 1) and exchangeable rows x_i ~ N(θ, 1)."""

    def simulator(rng: Generator, theta: Any) -> Any:
        return rng.normal(theta[:, None], 1, (len(theta), rows, 1))

    return Task(simulator=simulator, parameters=("mean",), summary="set", **_normal(1, 1))


def ar1(rows: int = 30, observed: float = 1.0) -> Task:
    """Return the task x_t = rho · x_{t−1} + N(0, 1), whose later steps are each seen with probability `observed`."""

    def simulator(rng: Generator, theta: Any) -> Any:
        x = rng.normal(size=(len(theta), rows, 1))
        for t in range(1, rows):
            x[:, t] += theta * x[:, t - 1]
        return Rows(x, (rng.random(x.shape[:2]) < observed) | (np.arange(rows) == 0))

    return Task(simulator=simulator, parameters=("rho",), summary="sequence", **_uniform(1, 1))


TASKS = ("two_moons", "gaussian_linear", "slcp", "mixed", "count", "gaussian_set", "ar1")


def get_task(name: str, **kwargs: Any) -> Task:
    """Return a built-in task, or the one that a function of yours builds.

    Args:
        name: `two_moons`, `gaussian_linear`, `slcp`, `mixed`, `count`, `gaussian_set`, `ar1` or `module:factory`.
        **kwargs: Keyword arguments for the task's factory.

    Returns:
        The task.

    Raises:
        UserError: If the name is unknown, or the factory fails or returns no `Task`.

    Example:
        >>> get_task("mixed").parameters
        ('shift', 'variance', 'probability')
    """
    if name not in TASKS and not is_factory(name):
        raise UserError(f"data.task={name} is neither module:factory nor built in; {suggestion(name, TASKS)}")
    task = call_factory(f"{__name__}:{name}" if name in TASKS else name, kwargs, "data.task")
    if not isinstance(task, Task):
        raise UserError(f"data.task={name} returned a {type(task).__name__}, not an mdn_jax.Task")
    return task
