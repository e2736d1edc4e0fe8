"""A model's variational bound, or the density of its latents, averaged over a set of examples."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lsgm_utils.diffusion.config import LikelihoodConfig
from lsgm_utils.evaluation.reader import Reader, posterior_draws
from lsgm_utils.models.lsgm import LSGM
from lsgm_utils.models.vae import VAE
from trainkeel.torch import in_turns


def likelihood_scores(
    model: LSGM, reader: Reader, config: LikelihoodConfig, title: str | None = None
) -> dict[str, Any]:
    """Return mean scores in nats: the bound for a model with a VAE, and `latent_nll` for any other.

    `title` labels a progress bar. Without it, no bar is shown.
    """
    if isinstance(model.vae, VAE):
        return _bound_scores(model, model.vae, reader, config, title)
    prior = model.prior
    assert prior is not None

    def rows() -> Iterator[Tensor]:
        draws = posterior_draws(model.vae, reader)
        for (z, generator), conditions in zip(draws, reader.condition_batches(), strict=True):
            found = prior.nll(z, config, prior.probes(len(z), config, generator), conditions=conditions)
            yield torch.stack([found.nll, *_solver_columns(found.nll, found.standard_error, found.nfe)], 1)

    nll, errors, nfe = _table(rows(), reader, title).T
    scores = {"latent_nll": float(nll.mean()), "latent_nll_standard_error": _standard_error(nll)}
    return scores | {"latent_dimensions": math.prod(prior.shape)} | _solver_scores(errors, nfe, config)


def _bound_scores(model: LSGM, vae: VAE, reader: Reader, config: LikelihoodConfig, title: str | None) -> dict[str, Any]:
    def rows() -> Iterator[Tensor]:
        batches = zip(reader.batches(vae), reader.condition_batches(), strict=True)
        for (images, thresholds, generator), conditions in batches:
            bound = model.bound(images, config, generator, thresholds, conditions=conditions)
            terms = [bound.importance_weighted, bound.reconstruction.mean(0), bound.kl.mean(0)]
            terms += _solver_columns(terms[0], bound.trace_error, bound.nfe)
            yield torch.cat([torch.stack(terms, 1), bound.group_kl, bound.channel_kl.expand(len(images), -1)], 1)

    # Each example has a row of five scalars, followed by the KL of every group and then of every channel.
    scalars, group_kl, channel_kl = np.hsplit(_table(rows(), reader, title), [5, 5 + len(vae.latent_shapes)])
    estimate, reconstruction, kl, errors, nfe = scalars.T
    nelbo = reconstruction + kl
    dimensions = math.prod(vae.shape)
    kinds = {"bin": "probability of binarised pixels", "normal": "density of values in [-1, 1], so it can be negative"}
    scores = {
        "nelbo": float(nelbo.mean()),
        "nelbo_standard_error": _standard_error(nelbo),
        "nll_estimate": float(estimate.mean()),
        "draws": config.draws,
        "bits_per_dim": float(nelbo.mean()) / (dimensions * math.log(2)),
        "dimensions": dimensions,
        "likelihood": kinds.get(vae.config.decoder_dist, f"probability of {vae.config.num_x_bits}-bit values"),
        "reconstruction": float(reconstruction.mean()),
        "kl": float(kl.mean()),
        "kl_per_group": group_kl.mean(0).tolist(),
        "kl_per_channel": channel_kl.mean(0).tolist(),
    }
    return scores if model.prior is None else scores | _solver_scores(errors, nfe, config)


def _solver_columns(like: Tensor, error: Tensor | None, nfe: float) -> list[Tensor]:
    """Return each example's trace error, NaN if it is unknown, and its number of evaluations, both [B]."""
    return [torch.full_like(like, math.nan) if error is None else error, torch.full_like(like, nfe)]


def _solver_scores(errors: np.ndarray, nfe: np.ndarray, config: LikelihoodConfig) -> dict[str, Any]:
    """Describe how the ODE was solved, what that cost, and the error that the probes leave in the mean."""
    # The examples' probes are independent, so their errors add in squares.
    error = None if np.isnan(errors).any() else math.sqrt(np.square(errors).sum()) / len(errors)
    probes = {"probes": config.probes} if config.trace == "hutchinson" else {}
    accuracy = {"tol": config.tol} if config.solver == "dopri5" else {"steps": config.steps or 50}
    solver = {"solver": config.solver, **accuracy, "ode_eps": config.ode_eps}
    return {"trace": config.trace, **probes, "trace_standard_error": error, **solver, "nfe": float(nfe.mean())}


def _table(rows: Iterator[Tensor], reader: Reader, title: str | None) -> np.ndarray:
    """Gather all ranks' rows in the order of the examples, as [examples, columns]."""
    return np.concatenate(list(in_turns(rows, len(reader), reader.runtime, title))).astype(np.float64)


def _standard_error(values: np.ndarray) -> float | None:
    return float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else None
