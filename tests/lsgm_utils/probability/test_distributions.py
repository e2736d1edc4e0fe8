"""The decoder's distributions, compared with brute force and SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from lsgm_utils.probability.distributions import make_distribution, output_channels


@pytest.mark.parametrize("name", ["dl", "dml"])
def test_a_pixels_probabilities_sum_to_one(name):
    torch.manual_seed(0)
    levels = torch.linspace(-1, 1, 8, dtype=torch.float64)
    x = torch.cartesian_prod(levels, levels, levels)[:, :, None, None]
    parameters = torch.randn(1, output_channels(name, 3), 1, 1, dtype=torch.float64).expand(len(x), -1, -1, -1)
    assert make_distribution(name, parameters, 3).log_p(x).flatten(1).sum(1).exp().sum() == pytest.approx(1, abs=1e-4)


def test_distributions_agree_with_scipy_and_have_finite_gradients_in_the_tails():
    x, parameters = torch.tensor(0.2).view(1, 1, 1, 1), torch.tensor([0.3, -2.0]).view(1, 2, 1, 1)
    logistic, clamped = stats.logistic(0.3, math.exp(-2)), 5 * np.tanh(np.array([0.3, -2]) / 5)
    mass = logistic.cdf(0.2 + 1 / 255) - logistic.cdf(0.2 - 1 / 255)
    assert make_distribution("dl", parameters, 8).log_p(x).item() == pytest.approx(math.log(mass), abs=1e-4)
    density = stats.norm(clamped[0], math.exp(clamped[1])).logpdf(0.2)
    assert make_distribution("normal", parameters, 8).log_p(x).item() == pytest.approx(density, abs=1e-4)
    far = torch.tensor([[30.0, -20.0], [0.0, 80.0]]).view(2, 2, 1, 1).requires_grad_()
    log_p = make_distribution("dl", far, 8).log_p(x).sum()
    assert log_p.isfinite() and torch.autograd.grad(log_p, far)[0].isfinite().all()
