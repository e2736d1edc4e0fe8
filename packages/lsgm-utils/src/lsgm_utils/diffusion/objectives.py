"""Denoising score matching as the prior's loss and as the cross-entropy in the VAE's bound."""

from collections.abc import Callable
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from lsgm_utils.diffusion.config import QMode
from lsgm_utils.diffusion.sde import MODES, SDE, Times
from lsgm_utils.probability.tensors import per_row, sum_rows

EpsFn = Callable[[Tensor, Tensor], Tensor]  # From z_t [B, ...] and t [B] to the predicted noise ε̂.
Q_MODES: tuple[str, ...] = get_args(QMode)


class ScoreLosses(NamedTuple):
    prior_loss: Tensor  # Σ w_p·(ε̂ − ε)², [B].
    cross_entropy: Tensor  # An unbiased estimate of the bound on −log p(z), in nats, [B].


def different_p_q_objectives(iw_sample_p: str, iw_sample_q: str) -> bool:
    """Whether the prior and the VAE train on different losses."""
    if iw_sample_p not in MODES or iw_sample_q not in Q_MODES:
        expected = f"iw_sample_p in {', '.join(MODES)} and iw_sample_q in {', '.join(Q_MODES)}"
        raise ValueError(f"expected {expected}; got {iw_sample_p!r} and {iw_sample_q!r}")
    return not (iw_sample_p in ("ll_uniform", "ll_iw") and iw_sample_q == "reweight_p_samples")


def score_losses(
    eps_fn: EpsFn,
    sde: SDE,
    z: Tensor,
    *,
    mode: str,
    time_eps: float,
    u: Tensor | None = None,
    noise: Tensor | None = None,
) -> ScoreLosses:
    """Both objectives from one diffusion of the latents `z`, [B, ...].

    Args:
        u: Uniform numbers [B] that become the times; by default random.
        noise: ε, like `z`; by default random.
    """
    times = sde.importance_sample(_uniform(z, u), mode, time_eps)
    return _losses(eps_fn, sde, z, times, time_eps, noise)


def shared_score_losses(
    eps_fn: EpsFn,
    sde: SDE,
    z: Tensor,
    *,
    mode: str,
    time_eps: float,
    kl_coeff: float = 1.0,
    u: Tensor | None = None,
    noise: Tensor | None = None,
) -> ScoreLosses:
    """`score_losses` for a single backward pass, through `prior_loss` alone.

    That gives the network the gradient of `prior_loss`, and `z` the gradient of `kl_coeff · cross_entropy`: for each
    example the two objectives differ by the factor w_q / w_p, which is applied to the gradient where it reaches `z`.
    """
    times = sde.importance_sample(_uniform(z, u), mode, time_eps)
    z = z.detach() + (z - z.detach()) * per_row(kl_coeff * times.w_q / times.w_p, z)
    losses = _losses(eps_fn, sde, z, times, time_eps, noise)
    return ScoreLosses(losses.prior_loss, losses.cross_entropy.detach())


def _uniform(z: Tensor, u: Tensor | None) -> Tensor:
    if u is not None and u.shape != z.shape[:1]:
        raise ValueError(f"expected u as [{len(z)}], got {list(u.shape)}")
    return torch.rand(len(z), dtype=z.dtype, device=z.device) if u is None else u.to(z)


def _losses(eps_fn: EpsFn, sde: SDE, z: Tensor, times: Times, time_eps: float, noise: Tensor | None) -> ScoreLosses:
    noise = torch.randn_like(z) if noise is None else noise
    z_t = per_row(sde.mean_coeff(times.t), z) * z + per_row(sde.var(times.t).sqrt(), z) * noise
    error = sum_rows((eps_fn(z_t, times.t) - noise).square())
    constant = z.shape[1:].numel() * sde.cross_entropy_const(time_eps)
    return ScoreLosses(times.w_p * error, times.w_q * error + constant)
