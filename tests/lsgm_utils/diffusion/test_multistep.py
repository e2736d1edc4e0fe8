"""The multistep solver, compared with diffusers' scheduler and with the ODE's own solution."""

import pytest
import torch
from torch.testing import assert_close

import lsgm_utils as lsgm
from lsgm_utils.diffusion.multistep import ORDER, noise_levels, unipc_sample
from tests.lsgm_utils.own import gaussian_eps, mixture_eps

VP = lsgm.make_sde("vpsde")
MIXTURE = mixture_eps(VP, [0.6, 0.4], [[-0.5, 0.4], [0.9, -0.6]], [0.3, 0.5])
SDES = [VP, lsgm.make_sde("sub_vpsde"), lsgm.make_sde("geometric_sde"), lsgm.make_sde("vesde", sigma2_max=100)]


def noise(count=200):
    return torch.randn(count, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("steps", [1, 2, 3, 10, 25])
def test_it_takes_the_steps_of_diffusers_unipc_scheduler(steps):
    diffusers = pytest.importorskip("diffusers")
    levels, z = noise_levels(VP, steps, 1e-5), noise()
    scheduler = diffusers.UniPCMultistepScheduler(solver_order=ORDER, solver_type="bh2", predict_x0=True)
    scheduler.set_timesteps(steps)
    scheduler.sigmas = torch.tensor([level.sigma / level.m for level in levels], dtype=torch.float64)
    for level, timestep in zip(levels[:-1], scheduler.timesteps, strict=True):
        z = scheduler.step(MIXTURE(z, z.new_full((len(z),), level.t)), timestep, z).prev_sample
    assert_close(unipc_sample(MIXTURE, VP, noise(), steps=steps).z, z, rtol=1e-5, atol=1e-5)


def test_ten_evaluations_come_close_to_the_adaptive_solution():
    times = []

    def counted(z, t):
        times.append(t[0].item())
        return MIXTURE(z, t)

    exact, found = lsgm.ode_sample(MIXTURE, VP, noise(), tol=1e-8).z, unipc_sample(counted, VP, noise())
    assert found.nfe == len(times) == 10 and times == sorted(times, reverse=True)
    assert (found.z - exact).std() < 0.01


@pytest.mark.parametrize("sde", SDES, ids=lambda sde: sde.sde_type)
def test_more_steps_converge_on_the_closed_form_for_gaussian_latents(sde):
    t = torch.tensor([1e-5, 1.0], dtype=torch.float64)
    end, start = (sde.mean_coeff(t) ** 2 * 0.5 + sde.var(t)).sqrt()
    for steps, tolerance in ((10, 3e-2), (100, 1e-3)):
        found = unipc_sample(gaussian_eps(sde, 0.5), sde, noise(4), steps=steps).z
        assert_close(found, noise(4) * end / start, rtol=tolerance, atol=0)
