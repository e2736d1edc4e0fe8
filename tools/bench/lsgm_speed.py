"""lsgm-utils' fixed trace probe and single backward pass, against the ways that they replace."""

import math
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchdiffeq import odeint

import lsgm_utils as lsgm
from lsgm_utils.models.building import build_prior, build_vae
from lsgm_utils.models.vae import VAE
from tools.bench.harness import Row, device, race
from trainkeel.vision import open_images

RUNS = Path("runs/bench/lsgm-demo")
TOL = ODE_EPS = 1e-5
IMAGES, COPIES = 8, 8  # Each copy has probes of its own, which gives the standard errors.


def _nll_in_t(prior: lsgm.ScorePrior, z: Tensor, redraw: bool) -> tuple[Tensor, int]:
    """Solve the likelihood ODE in t, with the probe drawn once or at every evaluation. Return the NLL and the NFE."""
    sde, fixed, count = prior.sde, lsgm.sample_rademacher_like(z), 0

    def slope(t: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        nonlocal count
        count += 1
        with torch.enable_grad():
            x = state[0].detach().requires_grad_()
            velocity = sde.f(t) * x + sde.g2(t) / (2 * sde.var(t).sqrt()) * prior(x, t.expand(len(x)))
            trace = lsgm.trace_df_dx_hutchinson(velocity, x, lsgm.sample_rademacher_like(x) if redraw else fixed)
        return velocity.detach(), trace

    span = torch.tensor([ODE_EPS, 1.0])
    z1, divergence = odeint(slope, (z, torch.zeros(len(z))), span, rtol=TOL, atol=TOL, options={"step_t": span[1:]})
    return -sde.end_log_p(z1[-1]).sum(1) - divergence[-1], count


def lsgm_probes() -> list[Row]:
    shutil.rmtree(RUNS, ignore_errors=True)
    lsgm.train(RUNS / "vae", preset="demo")
    lsgm.train_prior(RUNS / "vae", RUNS / "prior")
    model = lsgm.load_model(RUNS / "prior").requires_grad_(False)
    vae, prior = model.vae, model.prior
    assert isinstance(vae, VAE) and prior is not None
    torch.manual_seed(0)
    images = torch.from_numpy(open_images("sample:test").load_batch(np.arange(IMAGES))["images"])
    (z,) = vae.encode(vae.pixels.prepare(images)).latents
    exact = lsgm.ode_nll(prior, prior.sde, z, ode_eps=ODE_EPS, tol=TOL, trace="exact")
    z = z.repeat(COPIES, 1)
    ways: dict[str, Callable[[], tuple[Tensor, int]]] = {
        "redrawn at each evaluation, along t": lambda: _nll_in_t(prior, z, redraw=True),
        "fixed, along t": lambda: _nll_in_t(prior, z, redraw=False),
        "fixed (ours)": lambda: lsgm.ode_nll(prior, prior.sde, z, ode_eps=ODE_EPS, tol=TOL)[:2],
        "16 fixed (ours)": lambda: lsgm.ode_nll(prior, prior.sde, z, ode_eps=ODE_EPS, tol=TOL, probes=16)[:2],
    }
    rows: list[Row] = []
    for name, solve in ways.items():
        nll, nfe = solve()
        error = float(nll.view(COPIES, IMAGES).var(0).mean().sqrt())
        rows.append({"case": name, "evaluations": nfe})
        if name == "fixed (ours)":
            rows[-1] |= {"peer": "redrawn", "ratio": rows[0]["evaluations"] / nfe, "target": 20}
        rows[-1] |= {"mean nll": f"{nll.mean():.2f}", "its standard error": error / math.sqrt(nll.numel())}
        rows[-1] |= {"standard error of one image": error}
    return [*rows, {"case": "exact trace (ours)", "evaluations": exact.nfe, "mean nll": f"{exact.nll.mean():.2f}"}]


def _backward(case: str, width: int, images: int, repeats: int) -> list[Row]:
    """Time one backward pass against two. The prior is four times as wide as the VAE, as in the `mnist` preset."""
    torch.manual_seed(0)
    torch.set_default_device(device())
    narrow = [f"model.nvae.num_channels_{half}={width}" for half in ("enc", "dec")]
    vae = build_vae(lsgm.train_config("mnist", overrides=narrow).model, (1, 28, 28))
    config = lsgm.prior_config("mnist", overrides=[f"model.num_channels={4 * width}", "model.dropout=0"])
    prior = build_prior(config.model, lsgm.make_sde("vpsde"), vae.modelled_shape)
    for parameter in prior.network.parameters():  # Branches that start at zero would hide a wrong gradient.
        torch.nn.init.normal_(parameter, std=0.48 / width)
    x = vae.pixels.prepare(torch.rand(images, 1, 28, 28) * 2 - 1)
    noise = [torch.randn(images, *shape) for shape in vae.latent_shapes]
    draws = {"u": torch.rand(images), "noise": torch.randn(images, *prior.shape)}
    of_vae, of_prior = list(vae.parameters()), list(prior.parameters())

    def gradients(way: str) -> list[Tensor]:
        output, log_q, latents = vae(x, noise)
        rest = vae.reconstruction_nats(output, x) + lsgm.sum_log_q(log_q)
        losses = lsgm.shared_score_losses if way == "one" else lsgm.score_losses
        found = losses(prior, prior.sde, torch.cat(latents, 1), mode="drop_sigma2t_iw", time_eps=0.01, **draws)
        if way == "one":
            return list(torch.autograd.grad((rest + found.prior_loss).mean(), of_vae + of_prior))
        whole = way == "two whole"  # `loss.backward()` computes gradients for every parameter that the loss uses.
        first = torch.autograd.grad((rest + found.cross_entropy).mean(), of_vae + of_prior * whole, retain_graph=True)
        second = torch.autograd.grad(found.prior_loss.mean(), of_prior + of_vae * whole, allow_unused=True)
        return [*first[: len(of_vae)], *second[: len(of_prior)]]

    ours, rows = torch.cat([g.flatten() for g in gradients("one")]), []
    for way, name in (("two whole", "two `backward()` calls"), ("two", "two passes, each for its own network")):
        theirs = torch.cat([g.flatten() for g in gradients(way)])
        timed = race(lambda: gradients("one"), lambda: gradients(way), repeats)  # noqa: B023
        difference = f"{(ours - theirs).norm() / theirs.norm():.0e}"
        rows.append({"case": case, "peer": name, **timed, "target": 1.2, "gradients differ by": difference})
    return rows


def lsgm_backward() -> list[Row]:
    return _backward("a quarter of the width, 8 images", 16, 8, 11) + _backward("full width, 8 images", 64, 8, 5)
