import contextlib
import dataclasses
import pickle

import jax
import numpy as np
import pytest
from numpyro import distributions
from scipy import integrate, stats

import mdn_jax
from mdn_jax.data.sbibm_tasks import SBIBM
from trainkeel import UserError

SCIPY = [stats.uniform(1, 2), stats.gamma(3), stats.norm([0, 5], 1), stats.poisson(4), stats.bernoulli(0.3)]
NUMPYRO = [
    distributions.Uniform(1, 3),
    distributions.Gamma(3),
    distributions.Normal(np.array([0.0, 5.0]), 1).to_event(1),
    distributions.Poisson(4),
    distributions.Bernoulli(0.3),
]


def echo(rng, theta):
    return theta


@pytest.mark.parametrize(
    ("parts", "options"),
    [(SCIPY, {}), (SCIPY, {"batched": True}), (NUMPYRO, {"batched": True}), (NUMPYRO, {"backend": "jax"})],
)
def test_distributions_give_draws_names_supports_and_the_log_prior(parts, options):
    task = mdn_jax.Task(dict(zip("abcde", parts, strict=True)) | {"f": ["this", "that"]}, echo, **options)
    data = mdn_jax.draw_simulations(task, 1000)
    assert data.names == ("a", "b", "c_0", "c_1", "d", "e", "f")
    expected = [[1, 3], [0, None], [None, None], [None, None], "count", {"categories": ["0", "1"]}]
    assert [support.plain() for support in data.supports] == [*expected, {"categories": ["this", "that"]}]
    assert data.theta.mean(0) == pytest.approx([2, 3, 0, 5, 4, 0.3, 0.5], abs=0.2)
    exact = np.log(0.5 * stats.gamma.pdf(1, 3) * stats.norm.pdf(0) ** 2 * stats.poisson.pmf(2, 4) * 0.3 * 0.5)
    assert task.log_prior(np.array([[2, 1, 0, 5, 2, 1, 0]])) == pytest.approx([exact], rel=1e-5)


def test_such_a_task_can_go_to_a_worker():
    task = pickle.loads(pickle.dumps(mdn_jax.Task({"m": ["a", "b"], "s": stats.norm(3, 0.1)}, echo)))
    assert task.support[0].labels == ("a", "b")
    assert mdn_jax.draw_simulations(task, 20).theta[:, 1] == pytest.approx(3, abs=0.5)


def test_a_distribution_of_the_newer_kind_never_reaches_a_worker_changed():
    task = mdn_jax.Task([stats.Normal(mu=3, sigma=0.1)], echo)
    with contextlib.suppress(UserError):  # Some versions of SciPy unpickle it as the standard normal.
        task = pickle.loads(pickle.dumps(task))
    assert mdn_jax.draw_simulations(task, 20).theta == pytest.approx(3, abs=0.5)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"a": stats.norm}, "prior of a must be a distribution"),
        ({"a": (0, 1)}, "prior of a must be a distribution"),
        ({"a": stats.norm(0, -1)}, "prior of a has invalid arguments"),
        ({"a": stats.randint(-2, 2)}, "negative whole numbers"),
        ({"a": distributions.Dirichlet(jax.numpy.ones(3))}, "ties its coordinates together"),
    ],
)
def test_what_is_no_usable_distribution_is_refused(prior, message):
    with pytest.raises(UserError, match=message):
        mdn_jax.Task(prior, echo)


def test_the_benchmark_has_its_published_sizes():
    shapes = [
        (data.theta.shape[1], data.x.shape[1])
        for data in (mdn_jax.draw_simulations(mdn_jax.get_task(n), 3) for n in SBIBM)
    ]
    assert shapes == [(10, 10), (10, 10), (2, 2), (2, 2), (5, 8), (5, 100), (10, 10), (10, 100), (2, 10), (4, 20)]


def test_the_predator_and_prey_follow_an_independent_solver():
    theta, rng = np.array([0.9, 0.05, 0.8, 0.04]), np.random.default_rng(0)

    def derivative(t, u):
        return u[0] * (theta[0] - theta[1] * u[1]), u[1] * (theta[3] * u[0] - theta[2])

    exact = integrate.solve_ivp(derivative, (0, 19), [30, 1], t_eval=2.1 * np.arange(10), rtol=1e-9).y.ravel()
    logs = np.log(mdn_jax.get_task("lotka_volterra").simulator(rng, np.tile(theta, (2000, 1))))
    np.testing.assert_allclose(logs.mean(0), np.log(exact), atol=0.01)


def test_a_support_may_correct_one_parameter_and_a_replaced_prior_brings_its_own():
    task = mdn_jax.Task({"p": stats.uniform(0, 1), "n": stats.binom(10, 0.5)}, echo, support={"n": "count"})
    assert [support.plain() for support in mdn_jax.draw_simulations(task, 2).supports] == [[0, 1], "count"]
    other = dataclasses.replace(mdn_jax.Task({"p": stats.uniform(0, 1)}, echo), prior={"q": stats.uniform(2, 2)})
    assert (other.parameters, other.support[0].plain()) == (("q",), [2, 4])
    assert other.log_prior(np.array([[3.0]])) == pytest.approx(np.log(0.5))
