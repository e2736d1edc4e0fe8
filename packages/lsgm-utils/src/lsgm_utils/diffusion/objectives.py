"""Denoising score matching, which gives both the prior's loss and the cross-entropy in the VAE's bound."""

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
    """The two objectives of one diffusion of a batch of latents."""

    prior_loss: Tensor  # Σ w_p·(ε̂ − ε)², [B].
    cross_entropy: Tensor  # An unbiased estimate of the bound on −log p(z), in nats, [B].


def different_p_q_objectives(iw_sample_p: str, iw_sample_q: str) -> bool:
    """Say whether the prior and the VAE train on different losses.

    Args:
        iw_sample_p: The prior's weighting, as in `objective.iw_sample_p`.
        iw_sample_q: How the VAE's times are drawn, as in `objective.iw_sample_q`.

    Returns:
        False only if the prior has the likelihood weighting and the VAE reuses its times.

    Raises:
        ValueError: If either name is unknown.
    """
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
    """Diffuse latents once, and compute the prior's loss and the VAE's cross-entropy from the predicted noise.

    Args:
        eps_fn: A function from z_t [B, ...] and t [B] to the predicted noise.
        sde: The diffusion.
        z: The latents, [B, ...].
        mode: The prior's weighting and the density of the times, one of `sde.modes`.
        time_eps: The earliest time.
        u: Uniform numbers [B] from which the times are computed. By default they are drawn at random.
        noise: The diffusion's noise ε, shaped like `z`. By default it is drawn at random.

    Returns:
        `prior_loss` and `cross_entropy`, each [B]. The second is in nats.

    Raises:
        ValueError: If `mode` or `time_eps` does not suit the SDE, or if `u` has another shape.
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
    """Compute `score_losses` so that one backward pass, through `prior_loss`, trains both the prior and the VAE.

    That pass gives the network the gradient of `prior_loss`, and gives `z` the gradient of `kl_coeff · cross_entropy`.
    For each example the two objectives differ only by the factor w_q / w_p, so the gradient is multiplied by that
    factor where it reaches `z`.

    Args:
        eps_fn: A function from z_t [B, ...] and t [B] to the predicted noise.
        sde: The diffusion.
        z: The latents, [B, ...].
        mode: The prior's weighting and the density of the times, one of `sde.modes`.
        time_eps: The earliest time.
        kl_coeff: The coefficient of the KL term in the VAE's loss.
        u: Uniform numbers [B] from which the times are computed. By default they are drawn at random.
        noise: The diffusion's noise ε, shaped like `z`. By default it is drawn at random.

    Returns:
        `prior_loss` and `cross_entropy`, each [B]. The second is detached.

    Raises:
        ValueError: If `mode` or `time_eps` does not suit the SDE, or if `u` has another shape.
    """
    times = sde.importance_sample(_uniform(z, u), mode, time_eps)
    # This keeps the value of z and scales its gradient.
    z = z.detach() + (z - z.detach()) * per_row(kl_coeff * times.w_q / times.w_p, z)
    losses = _losses(eps_fn, sde, z, times, time_eps, noise)
    return ScoreLosses(losses.prior_loss, losses.cross_entropy.detach())


def _uniform(z: Tensor, u: Tensor | None) -> Tensor:
    """Return one uniform number for each example: those of `u`, or else random ones."""
    if u is not None and u.shape != z.shape[:1]:
        raise ValueError(f"expected u as [{len(z)}], got {list(u.shape)}")
    return torch.rand(len(z), dtype=z.dtype, device=z.device) if u is None else u.to(z)


def _losses(eps_fn: EpsFn, sde: SDE, z: Tensor, times: Times, time_eps: float, noise: Tensor | None) -> ScoreLosses:
    noise = torch.randn_like(z) if noise is None else noise
    z_t = per_row(sde.mean_coeff(times.t), z) * z + per_row(sde.var(times.t).sqrt(), z) * noise
    error = sum_rows((eps_fn(z_t, times.t) - noise).square())
    constant = z.shape[1:].numel() * sde.cross_entropy_const(time_eps)
    return ScoreLosses(times.w_p * error, times.w_q * error + constant)
