"""The built-in tasks: sbibm's ten, the original project's two, and two with rows."""

from typing import Any

import numpy as np
from numpy.random import Generator

from mdn_jax.data import sbibm_tasks
from mdn_jax.data.rows import Rows
from mdn_jax.data.sbibm_tasks import SBIBM, normal_prior, uniform_prior
from mdn_jax.data.tasks import Task
from trainkeel.commands import call_factory, is_factory
from trainkeel.errors import UserError, suggestion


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

    return Task(simulator=simulator, parameters=("mean",), summary="set", **normal_prior(1, 1))


def ar1(rows: int = 30, observed: float = 1.0) -> Task:
    """Return the task x_t = rho · x_{t−1} + N(0, 1), whose later steps are each seen with probability `observed`."""

    def simulator(rng: Generator, theta: Any) -> Any:
        x = rng.normal(size=(len(theta), rows, 1))
        for t in range(1, rows):
            x[:, t] += theta * x[:, t - 1]
        return Rows(x, (rng.random(x.shape[:2]) < observed) | (np.arange(rows) == 0))

    return Task(simulator=simulator, parameters=("rho",), summary="sequence", **uniform_prior(1, 1))


TASKS = (*SBIBM, "mixed", "count", "gaussian_set", "ar1")


def get_task(name: str, **kwargs: Any) -> Task:
    """Return a built-in task, or the one that a function of yours builds.

    Args:
        name: One of sbibm's ten, such as `slcp`; `mixed`, `count`, `gaussian_set` or `ar1`; or `module:factory`.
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
    module = sbibm_tasks.__name__ if name in SBIBM else __name__
    task = call_factory(f"{module}:{name}" if name in TASKS else name, kwargs, "data.task")
    if not isinstance(task, Task):
        raise UserError(f"data.task={name} returned a {type(task).__name__}, not an mdn_jax.Task")
    return task
