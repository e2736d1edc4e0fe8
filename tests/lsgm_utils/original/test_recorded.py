"""Results compared with values that were recorded from the original."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import lsgm_utils as lsgm
from tests.lsgm_utils.own import RECORDED, gaussian_eps, mixture_eps
from tests.recorded_cases import load_cases

double = partial(torch.tensor, dtype=torch.float64)


def entries(name):
    found = json.loads((RECORDED / f"{name}.json").read_text())
    return pytest.mark.parametrize("entry", found, ids=[entry["args"]["sde_type"] for entry in found])


def sde_of(entry):
    return lsgm.make_sde(**{key: value for key, value in entry["args"].items() if key != "time_eps"})


@pytest.mark.parametrize("case", load_cases("lsgm_utils"), ids=str)
def test_helper(case):
    case.check()


@entries("sde")
def test_coefficients_and_importance_weights(entry):
    sde, t, time_eps = sde_of(entry), double(entry["t"]), entry["args"]["time_eps"]
    for name in ("f", "g2", "var", "mean_coeff", "normal_eps_coeff"):
        assert_allclose(getattr(sde, name)(t), entry[name], 1e-6, 1e-12, err_msg=name)
    assert_allclose(sde.inv_var(sde.var(t)), t, 1e-6)
    assert sde.cross_entropy_const(time_eps) == pytest.approx(entry["cross_entropy_const"])
    assert set(sde.modes) == set(entry["modes"])
    for mode, want in entry["modes"].items():
        for dtype, rtol in ((torch.float64, 1e-5), (torch.float32, 1e-3)):
            times = sde.importance_sample(torch.tensor(entry["u"], dtype=dtype), mode, time_eps)
            for name, got in times._asdict().items():
                assert got.dtype == dtype
                assert_allclose(got, want[name], rtol, 1e-9, err_msg=f"{mode} {name}")


@entries("sde")
def test_every_mode_estimates_a_gaussians_cross_entropy(entry):
    sde, case, count = sde_of(entry), entry["gaussian"][-1], 100_000
    torch.manual_seed(0)
    z, predict = case["s2"] ** 0.5 * torch.randn(count, 1, dtype=torch.float64), gaussian_eps(sde, case["s2"])
    for mode, spread in case["modes"].items():
        found = lsgm.score_losses(predict, sde, z, mode=mode, time_eps=entry["args"]["time_eps"]).cross_entropy
        assert found.mean() == pytest.approx(case["cross_entropy"], abs=4 * spread["std_total"] / count**0.5), mode
    ode = case["ode"]
    found = lsgm.ode_nll(predict, sde, double(ode["z"])[:, None], ode_eps=ode["ode_eps"], tol=1e-7, trace="exact")
    assert_allclose(found.nll, ode["nll"], atol=1e-3)


@entries("mixture")
def test_ode_on_mixtures(entry):
    sde, z, solver = sde_of(entry), double(entry["z"]), {"ode_eps": entry["ode_eps"], "tol": 1e-7}
    predict = mixture_eps(sde, entry["weights"], entry["means"], entry["s2"])
    assert_allclose(lsgm.ode_sample(predict, sde, double(entry["z_at_1"]), **solver).z, z, atol=1e-3)
    assert_allclose(lsgm.ode_nll(predict, sde, z, trace="exact", **solver).nll, entry["nll"], atol=1e-3)


@pytest.mark.parametrize("name", ["binary", "colour", "multiscale", "stage1_dl", "stage1_normal"])
def test_checkpoint(name):
    with np.load(RECORDED / f"{name}.npz") as arrays:
        data = {key: torch.from_numpy(value) for key, value in arrays.items()}
    model, x = lsgm.load_original(RECORDED / f"{name}.pt").requires_grad_(False), data["x"] / data["levels"] * 2 - 1
    groups, stride = range(len(model.vae.latent_shapes)), x.shape[-1] // 32
    noise = [data[f"noise_{j}"] for j in groups]
    posterior = model.vae.encode(x, noise)
    for j in groups:
        assert_allclose(posterior.latents[j], data[f"latent_{j}"], 1e-4, 2e-4)
        assert_allclose(posterior.log_q[j], data[f"log_q_{j}"], 1e-4, 2e-4)
    for output in (model.vae.decode(posterior.latents), model.vae(x, noise).output):
        assert_allclose(output.mean()[..., ::stride, ::stride], data["mean"], 1e-4, 2e-4)
        assert_allclose(output.log_p(x)[..., ::stride, ::stride], data["log_p"], 1e-3, 2e-2)
    if "eps" not in data:
        assert model.prior is None and model.sde is None
        return
    z, t = data["z"], data["t"]
    assert_allclose(model.prior(z, t), data["eps"], 1e-4, 2e-4)
    if "eps_raw" in data:
        raw = lsgm.load_original(RECORDED / f"{name}.pt", ema=False).requires_grad_(False)
        assert_allclose(raw.prior(z, t), data["eps_raw"], 1e-4, 2e-4)
        assert_allclose(lsgm.ode_sample(model.prior, model.sde, z, ode_eps=1e-3, tol=1e-5).z, data["ode_z"], atol=2e-2)
    draws = {"u": data["u"], "noise": data["diffusion_noise"], "time_eps": 0.01}
    losses = lsgm.score_losses(model.prior, model.sde, z.requires_grad_(), mode="drop_sigma2t_iw", **draws)
    assert_allclose(losses.prior_loss.detach(), data["prior_loss"], 1e-3)
    assert_allclose(losses.cross_entropy.detach(), data["cross_entropy"], 1e-3, 0.1)
    assert_allclose(torch.autograd.grad(losses.cross_entropy.sum(), z)[0], data["cross_entropy_grad"], 1e-3, 2e-3)
