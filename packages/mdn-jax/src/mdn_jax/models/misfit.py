"""A test of whether the simulator could have produced an observation. It needs only what training has stored.

Each column is mapped to normal scores, and a Gaussian mixture is fitted to the simulations' scores. The p-value is
conformal: it is the share of held-out simulations whose density under that mixture is at most the observation's. So
it is uniform for data from the simulator even where the mixture fits badly, which costs only power.
"""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from mdn_jax.data.rows import Rows
from mdn_jax.distributions.fitting import Mixture, fit_mixture

SCORES = np.linspace(-3.5, 3.5, 57)  # A column's quantiles are stored at these normal scores.
TAIL_KNOTS = 12  # Beyond a column's range, its score rises as steeply as over this many knots at that end.
MAX_SCORE = 1e3
MAX_FITTED, MAX_HELD_OUT, MAX_COMPONENTS = 6000, 2000, 24
MAX_WIDTH = 48  # More columns are reduced to principal components, and the size of what these leave out.
PROFILE = 12  # A set or a sequence is described by this many values of each column.
BLOCK = 512  # This many observations are scored at once.
Stats = dict[str, Any]


def fit_misfit(x: Any, ordered: bool, rng: np.random.Generator) -> Stats:
    """Fit the test to centred simulations from the prior, which are [N, ...] or `Rows` and in a random order."""
    table = _describe(x, ordered)
    held = min(len(table) // 4, MAX_HELD_OUT)
    fitted = table[held:][:MAX_FITTED]
    levels = np.concatenate([[0], special.ndtr(SCORES[1:-1]), [1]])
    columns = [column[np.isfinite(column)] for column in fitted.T]
    knots = [np.quantile(column if len(column) else [0], levels, method="inverted_cdf") for column in columns]
    stats: Stats = {"knots": np.array(knots, np.float32), "ordered": np.array(ordered, np.float32)}
    # Ties are spread over their range of scores, or else components would collapse onto them.
    z = _scores(stats["knots"], fitted, rng.random(fitted.shape))
    if z.shape[1] > MAX_WIDTH:
        axes = np.linalg.svd(np.nan_to_num(z), full_matrices=False)[2][: min(MAX_WIDTH - 2, len(z) // 2)]
        stats["axes"] = np.ascontiguousarray(axes, np.float32)
    z = _reduce(stats, z)
    size = int(np.clip(len(z) // (20 * z.shape[1]), 1, MAX_COMPONENTS))
    filled = np.where(np.isnan(z), rng.normal(size=z.shape), z)
    for components in (1, 1, size) if np.isnan(z).any() else ():  # This is stochastic EM for the missing cells.
        mixture = fit_mixture(filled, (components,), floor=3e-3, iterations=10)
        filled = _fill(mixture, z, rng.random((len(z), z.shape[1] + 1)))
    stats["mixture"] = fit_mixture(filled, (size,), floor=3e-3, iterations=20)
    stats["held_out"] = np.sort(_surprise(stats, table[:held])).astype(np.float32)
    return stats


def misfit_p_values(stats: Stats, x: Any) -> NDArray[np.float64]:
    """Return the p-value of each centred observation, [B]. The least possible is 1 / (held-out simulations + 1)."""
    held_out, surprise = stats["held_out"], _surprise(stats, _describe(x, bool(stats["ordered"]))).astype(np.float32)
    return np.asarray((len(held_out) - np.searchsorted(held_out, surprise) + 1) / (len(held_out) + 1))


def _describe(x: Any, ordered: bool) -> NDArray[np.float32]:
    """Return one vector for each observation, [B, features], with NaN for what is missing."""
    if not isinstance(x, Rows):
        return np.asarray(x, np.float32).reshape(len(x), -1)
    counts = x.mask.sum(1)
    values = np.where(x.mask[..., None], x.values, np.nan).astype(np.float32)
    if ordered:
        values = np.take_along_axis(values, np.where(x.mask, x.times, np.inf).argsort(1)[..., None], 1)
    else:
        values = np.sort(values, 1)
    places = np.rint(np.linspace(0, 1, PROFILE) * (counts[:, None] - 1))
    profile = np.take_along_axis(values, places.astype(int)[..., None], 1).reshape(len(values), -1)
    present = np.ma.masked_invalid(values)
    parts = [present.min(1), present.max(1), present.mean(1), present.std(1)]
    if ordered:
        parts.append(np.ma.masked_invalid(np.abs(np.diff(values, axis=1, prepend=values[:, :1]))).mean(1))
    return np.column_stack([profile, counts, *(np.ma.filled(part, np.nan) for part in parts)]).astype(np.float32)


def _scores(knots: NDArray[Any], table: NDArray[Any], within_ties: Any = 0.5) -> NDArray[np.float64]:
    """Map each column to normal scores. A tied value gets the point at the share `within_ties` of its probability."""
    z, shares = np.zeros(table.shape), np.broadcast_to(within_ties, table.shape)
    for j, own in enumerate(knots.astype(np.float64)):
        if own[0] == own[-1]:  # A constant column tells nothing, and has a warning of its own.
            continue
        column = table[:, j].astype(np.float64)
        last, first = np.interp(column, own, SCORES), -np.interp(-column, -own[::-1], SCORES)
        z[:, j] = special.ndtri(special.ndtr(first) + shares[:, j] * (special.ndtr(last) - special.ndtr(first)))
        # A column that piles up at a bound has no tail there, so any value beyond the bound is far out.
        tails = np.maximum([own[TAIL_KNOTS] - own[0], own[-1] - own[-1 - TAIL_KNOTS]], 1e-5 * (own[-1] - own[0]))
        beyond = np.minimum(column - own[0], 0) / tails[0] + np.maximum(column - own[-1], 0) / tails[1]
        z[:, j] += beyond * (SCORES[TAIL_KNOTS] - SCORES[0])
    return np.clip(z, -MAX_SCORE, MAX_SCORE)


def _reduce(stats: Stats, z: NDArray[Any]) -> NDArray[Any]:
    if "axes" not in stats:
        return z
    present, z = np.isfinite(z), np.nan_to_num(z)
    kept = z @ stats["axes"].T
    return np.column_stack([kept, np.linalg.norm(present * (z - kept @ stats["axes"]), axis=1), present.mean(1)])


def _surprise(stats: Stats, table: NDArray[Any]) -> NDArray[np.float64]:
    """Return −log density of each observation's scores, up to a constant, [B]."""
    z, mixture = _reduce(stats, _scores(stats["knots"], table)), stats["mixture"]
    uniforms = np.zeros((len(z), z.shape[1] + 1))
    for i in np.flatnonzero(np.isnan(z).any(1)):  # A row seeds its own draw, so that its neighbours do not matter.
        uniforms[i] = np.random.default_rng(zlib.crc32(np.nan_to_num(table[i]).tobytes())).random(z.shape[1] + 1)
    z = _fill(mixture, z, uniforms)
    blocks = np.split(z, range(BLOCK, len(z), BLOCK))
    return -np.concatenate([special.logsumexp(_log_components(mixture, block), 0) for block in blocks])


def _log_components(mixture: Mixture, z: NDArray[Any]) -> NDArray[np.float64]:
    """Return each component's weighted log density, [K, B], at points z that are [B, p] or [K, B, p]."""
    whiteners = mixture["whiteners"].astype(np.float64)
    whitened = (z - mixture["means"][:, None]) @ whiteners.swapaxes(1, 2)
    offsets = mixture["log_weights"] + np.log(np.diagonal(whiteners, axis1=1, axis2=2)).sum(1)
    return np.asarray(offsets[:, None] - 0.5 * np.square(whitened).sum(-1))


def _fill(mixture: Mixture, z: NDArray[Any], uniforms: NDArray[Any]) -> NDArray[Any]:
    """Draw the missing entries of z [B, p] given the others, so that one reference serves every pattern of gaps.

    The draws are made from `uniforms`, [B, p + 1].
    """
    z, whiteners, means = z.copy(), mixture["whiteners"].astype(np.float64), mixture["means"][:, None]
    precisions = whiteners.swapaxes(1, 2) @ whiteners  # [K, p, p]
    gaps = np.isnan(z).sum(1)
    for count in np.unique(gaps[gaps > 0]):
        alike = np.flatnonzero(gaps == count)
        for rows in np.split(alike, range(BLOCK, len(alike), BLOCK)):
            missing = np.nonzero(np.isnan(z[rows]))[1].reshape(-1, count)  # [B, count]
            inner = precisions[:, missing[:, :, None], missing[:, None]]  # [K, B, count, count]
            offsets = np.nan_to_num(z[rows] - means)  # [K, B, p]
            pull = np.take_along_axis(offsets @ precisions, missing[None], 2)
            np.put_along_axis(offsets, missing[None], -np.linalg.solve(inner, pull[..., None])[..., 0], 2)
            logits = _log_components(mixture, means + offsets) - 0.5 * np.linalg.slogdet(inner)[1]
            edges = special.softmax(logits, 0).cumsum(0)[:-1]
            chosen = (edges < uniforms[rows, -1]).sum(0), np.arange(len(rows))
            noise = special.ndtri(uniforms[rows, :count, None])
            noise = np.linalg.solve(np.linalg.cholesky(inner[chosen]).swapaxes(1, 2), noise)[..., 0]
            z[rows[:, None], missing] = np.take_along_axis((means + offsets)[chosen], missing, 1) + noise
    return z
