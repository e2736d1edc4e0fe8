"""The ten tasks of the benchmark sbibm (Lueckmann et al., 2021). Every simulator takes a batch of θ, [n, d]."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator

from mdn_jax.data.tasks import Task
from trainkeel.errors import UserError

SBIBM = (
    "gaussian_linear",
    "gaussian_linear_uniform",
    "gaussian_mixture",
    "two_moons",
    "slcp",
    "slcp_distractors",
    "bernoulli_glm",
    "bernoulli_glm_raw",
    "sir",
    "lotka_volterra",
)
# The benchmark draws its stimulus and its distractors from NumPy's legacy generator with this seed.
CONSTANTS_SEED = 42
Derivative = Callable[[Any], Any]


def uniform_prior(d: int, half_width: float) -> dict[str, Any]:
    """Return the `Task` arguments for a uniform prior on a box around the origin."""
    return {
        "prior": lambda rng, n: rng.uniform(-half_width, half_width, (n, d)),
        "support": [(-half_width, half_width)] * d,
        "log_prior": lambda theta: np.full(len(theta), -d * math.log(2 * half_width)),
        "batched": True,
    }


def normal_prior(d: int, variance: float) -> dict[str, Any]:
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

    return Task(simulator=simulator, reference=reference, **uniform_prior(2, 1))


def _add_noise(rng: Generator, theta: Any) -> Any:
    return rng.normal(theta, math.sqrt(0.1))


def gaussian_linear(d: int = 10) -> Task:
    """Return the task that observes d normal parameters through normal noise."""
    return Task(
        simulator=_add_noise,
        reference=lambda rng, x, n: rng.normal(x / 2, math.sqrt(0.05), (n, d)),
        **normal_prior(d, 0.1),
    )


def gaussian_linear_uniform(d: int = 10) -> Task:
    """Return the task that observes d uniform parameters through normal noise."""
    return Task(simulator=_add_noise, **uniform_prior(d, 1))


def gaussian_mixture() -> Task:
    """Return the task that observes two parameters through noise that is either wide or ten times narrower."""

    def simulator(rng: Generator, theta: Any) -> Any:
        scale = np.where(rng.random((len(theta), 1)) < 0.5, 1, 0.1)
        return rng.normal(theta, scale)

    return Task(simulator=simulator, **uniform_prior(2, 10))


def _four_points(rng: Generator, theta: Any) -> Any:
    covariance = np.empty((len(theta), 2, 2))
    covariance[:, [0, 1], [0, 1]] = theta[:, 2:4] ** 4 + 1e-6
    covariance[:, 0, 1] = covariance[:, 1, 0] = np.tanh(theta[:, 4]) * (theta[:, 2] * theta[:, 3]) ** 2
    noise = rng.normal(size=(len(theta), 4, 2)) @ np.linalg.cholesky(covariance).swapaxes(1, 2)
    return (theta[:, None, :2] + noise).reshape(-1, 8)


def slcp() -> Task:
    """Return the task with a simple likelihood and a complex posterior: four points from a bivariate normal."""
    return Task(simulator=_four_points, **uniform_prior(5, 3))


def slcp_distractors() -> Task:
    """Return slcp with its 8 columns shuffled among 92 that hold a mixture of Student's t, whatever θ is."""
    constants, components, width = np.random.RandomState(CONSTANTS_SEED), 20, 92
    centres = 15 * constants.normal(size=(components, width))
    factors = np.empty((components, width, width))
    for factor in factors:
        factor[:] = 3 * np.tril(constants.normal(size=(width, width)))
        factor += 3 * np.diag(np.exp(constants.normal(size=width)))
    order = constants.permutation(8 + width)

    def simulator(rng: Generator, theta: Any) -> Any:
        n = len(theta)
        chosen = rng.integers(components, size=n)
        student = rng.normal(size=(n, width)) / np.sqrt(rng.chisquare(2, (n, 1)) / 2)
        noise = centres[chosen] + np.einsum("nij,nj->ni", factors[chosen], student)
        return np.concatenate([_four_points(rng, theta), noise], 1)[:, order]

    return Task(simulator=simulator, **uniform_prior(5, 3))


def _spiking_neuron(summarise: bool) -> Task:
    """Return a Bernoulli GLM, whose θ is an offset and a smooth filter of the last nine steps of a stimulus."""
    from scipy import linalg, special, stats

    stimulus = np.random.RandomState(CONSTANTS_SEED).normal(size=100)
    design = np.column_stack([np.ones(100), linalg.toeplitz(stimulus, np.zeros(9))])  # [100 steps, 10]
    difference = np.eye(9) - np.eye(9, k=-1)
    roughness = difference @ difference + np.diag(np.sqrt(np.arange(9) / 9))
    precision = linalg.block_diag(0.5, roughness.T @ roughness)

    def simulator(rng: Generator, theta: Any) -> Any:
        spikes = rng.binomial(1, special.expit(theta @ design.T))
        return spikes @ design if summarise else spikes

    return Task(stats.multivariate_normal(cov=np.linalg.inv(precision)), simulator, batched=True)


def bernoulli_glm() -> Task:
    """Return the task that observes a neuron's number of spikes and its nine spike-triggered sums."""
    return _spiking_neuron(summarise=True)


def bernoulli_glm_raw() -> Task:
    """Return the task that observes whether that neuron spikes, in each of 100 steps."""
    return _spiking_neuron(summarise=False)


def _integrate(derivative: Derivative, state: Any, interval: float, steps: int) -> Any:
    """Return the state [2, n] at ten times that are `interval` apart, as [2, n, 10]. It takes RK4 `steps` between."""
    h, states = interval / steps, [state]
    for step in range(1, 9 * steps + 1):
        k1 = derivative(state)
        k2 = derivative(state + h / 2 * k1)
        k3 = derivative(state + h / 2 * k2)
        k4 = derivative(state + h * k3)
        state = state + h * (k1 + 2 * k2 + 2 * k3 + k4) / 6
        if step % steps == 0:
            states.append(state)
    return np.stack(states, -1)


def sir() -> Task:
    """Return the task that tests 1,000 people of a million on every 17th day of an SIR epidemic."""
    from scipy import stats

    def simulator(rng: Generator, theta: Any) -> Any:
        beta, gamma = theta.T

        def derivative(log_shares: Any) -> Any:
            susceptible, infected = np.exp(log_shares)
            return np.stack([-beta * infected, beta * susceptible - gamma])

        start = np.log([1 - 1e-6, 1e-6])[:, None].repeat(len(theta), 1)
        infected = np.exp(_integrate(derivative, start, interval=17, steps=68)[1])
        return rng.binomial(1000, np.minimum(infected, 1))

    prior = {"beta": stats.lognorm(0.5, scale=0.4), "gamma": stats.lognorm(0.2, scale=0.125)}
    return Task(prior, simulator, batched=True)


def lotka_volterra() -> Task:
    """Return the task that observes prey and then predators at ten times, with 10% of noise."""
    from scipy import stats

    def simulator(rng: Generator, theta: Any) -> Any:
        alpha, beta, gamma, delta = theta.T

        def derivative(log_sizes: Any) -> Any:
            prey, predators = np.exp(log_sizes)
            return np.stack([alpha - beta * predators, delta * prey - gamma])

        start = np.log([30, 1])[:, None].repeat(len(theta), 1)
        log_sizes = np.concatenate(_integrate(derivative, start, interval=2.1, steps=105), 1)
        return rng.lognormal(np.clip(log_sizes, math.log(1e-10), math.log(1e4)), 0.1)

    rate, interaction = stats.lognorm(0.5, scale=math.exp(-0.125)), stats.lognorm(0.5, scale=math.exp(-3))
    return Task({"alpha": rate, "beta": interaction, "gamma": rate, "delta": interaction}, simulator, batched=True)
