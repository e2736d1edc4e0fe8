"""Solvers and objectives, compared with closed forms."""

import math

import pytest
import torch
from scipy.stats import multivariate_normal
from torch.testing import assert_close

import lsgm_utils as lsgm
from tests.lsgm_utils.own import Score, gaussian_eps

VP = lsgm.make_sde("vpsde")
COVARIANCE = torch.tensor([[1.0, 0.8, 0.3], [0.8, 1.0, 0.5], [0.3, 0.5, 0.6]], dtype=torch.float64)


def correlated_eps(z, t):
    spread = VP.mean_coeff(t)[:, None, None] ** 2 * COVARIANCE + VP.var(t)[:, None, None] * torch.eye(3)
    return VP.var(t).sqrt()[:, None] * torch.linalg.solve(spread, z)


def test_small_times_keep_their_digits_in_float32():
    assert VP.var(torch.tensor([1e-6, 1e-7])).tolist() == pytest.approx([1e-7, 1e-8], rel=1e-3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: VP.importance_sample(torch.rand(2), "ll_iw", 0), "infinite weights"),
        (lambda: lsgm.make_sde("geometric_sde").importance_sample(torch.rand(2), "drop_all_iw", 0), "no mode"),
        (lambda: lsgm.make_sde("vesde"), "needs sigma2_max"),
        (lambda: lsgm.make_sde("geometric_sde", sigma2_max=1.0), "below 1"),
        (lambda: lsgm.make_sde("vp"), "one of vpsde"),
        (lambda: lsgm.ancestral_sample(None, lsgm.make_sde("vesde", sigma2_max=9), torch.zeros(1, 1)), "not vesde"),
        (lambda: lsgm.ode_sample(None, VP, torch.zeros(1, 1), ode_eps=0), "above 0"),
        (lambda: lsgm.ode_nll(None, VP, torch.zeros(1, 20_000), trace="exact"), "limited to 16,384"),
    ],
)
def test_settings_that_cannot_work_are_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_several_probes_give_a_standard_error_and_the_exact_trace_needs_none():
    torch.manual_seed(0)
    z = torch.tensor([[0.5, -0.2, 0.3]], dtype=torch.float64)
    truth = -multivariate_normal(cov=COVARIANCE).logpdf(z)
    exact = lsgm.ode_nll(correlated_eps, VP, z, trace="exact")
    assert exact.nll.item() == pytest.approx(truth, abs=2e-3) and exact.standard_error.item() == 0
    one, many = (lsgm.ode_nll(correlated_eps, VP, z.repeat(400, 1), tol=1e-4, probes=n) for n in (1, 8))
    assert one.standard_error is None and one.nfe < 200
    assert one.nll.mean() == pytest.approx(truth, abs=4 * one.nll.std().item() / 20)
    assert many.nll.std() == pytest.approx(one.nll.std().item() / 8**0.5, rel=0.2)
    assert many.standard_error.square().mean().sqrt() == pytest.approx(many.nll.std().item(), rel=0.2)


@pytest.mark.parametrize("sde", [VP, lsgm.make_sde("geometric_sde")], ids=["vp", "geometric"])
def test_the_solver_stays_between_its_ends(sde):
    seen, predict = [], gaussian_eps(sde, 0.25)
    for solve in (lsgm.ode_sample, lsgm.ode_nll):
        solve(lambda z, t: seen.append(t[0].item()) or predict(z, t), sde, torch.ones(2, 1), ode_eps=1e-3, tol=1e-2)
    assert min(seen) == pytest.approx(1e-3, rel=1e-6) and max(seen) == 1


def test_a_stuck_solver_says_where_and_fixed_steps_get_through():
    def rough(z, t):
        return gaussian_eps(VP, 0.25)(z, t) + (t[:, None] < 0.5) * 0.01 * torch.randn_like(z)

    torch.manual_seed(0)
    z1 = torch.ones(4, 1)
    with pytest.raises(lsgm.SolverError, match=r"cap of 300 evaluations at t = 0\.[45].*solver=rk4"):
        lsgm.ode_sample(rough, VP, z1, tol=1e-7, max_evaluations=300)
    with pytest.raises(lsgm.SolverError, match=r"not finite.* at t = "):
        lsgm.ode_sample(lambda z, t: z * math.nan, VP, z1)
    for solver, per_step in {"rk4": 4, "heun2": 2, "midpoint": 2, "euler": 1}.items():
        found = lsgm.ode_sample(rough, VP, z1, solver=solver, steps=60)
        assert found.nfe == 60 * per_step
        assert_close(found.z, z1 / 2, atol=0.03, rtol=0)
    found = lsgm.ode_nll(gaussian_eps(VP, 0.25), VP, z1, solver="rk4", steps=20)
    assert found.nll[0].item() == pytest.approx(-multivariate_normal(cov=0.25).logpdf(1), abs=2e-3)


@pytest.mark.parametrize("variance", ["beta", "posterior"])
@pytest.mark.parametrize("sde", [VP, lsgm.make_sde("geometric_sde")], ids=["vp", "geometric"])
def test_ancestral_samples_have_the_datas_spread_and_are_not_clipped(sde, variance):
    torch.manual_seed(0)
    z = lsgm.ancestral_sample(gaussian_eps(sde, 4.0), sde, torch.randn(4000, 1), variance=variance).z
    assert z.std() == pytest.approx(2, rel=0.06) and z.abs().max() > 5


@pytest.mark.parametrize("mode", ["ll_iw", "drop_all_uniform", "drop_sigma2t_iw", "rescale_iw"])
def test_one_backward_pass_gives_the_gradients_of_two(mode):
    torch.manual_seed(0)
    network, z = Score().double(), torch.randn(8, 3, dtype=torch.float64, requires_grad=True)
    options = {"mode": mode, "time_eps": 0.01, "u": torch.rand(8), "noise": torch.randn_like(z)}
    two = lsgm.score_losses(network, VP, z, **options)
    (for_z,) = torch.autograd.grad(0.7 * two.cross_entropy.sum(), z, retain_graph=True)
    (for_network,) = torch.autograd.grad(two.prior_loss.sum(), network.layer.weight)
    one = lsgm.shared_score_losses(network, VP, z, kl_coeff=0.7, **options)
    one.prior_loss.sum().backward()
    assert_close((z.grad, network.layer.weight.grad, *one), (for_z, for_network, *two))
