"""All calibration checks of one posterior, and what they mean in words."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from scipy import stats

from mdn_jax.data.floats import as_floats
from mdn_jax.data.rows import values_of
from mdn_jax.diagnostics.dependence import dependence_scores
from mdn_jax.diagnostics.statistics import central_coverage, sbc_ranks, spread_ranks, tarp
from mdn_jax.models.posterior import Posterior, score_draws
from mdn_jax.models.spec import in_parameter_order
from mdn_jax.runtime.compiling import compiled
from trainkeel.errors import UserError

ALPHA = 0.01  # The chance, at most, that an exact posterior fails the tests of ranks, and that it fails on dependence.
LEVELS = (0.5, 0.8, 0.9, 0.95)
POINTS = 2**15  # The number of draws in one call, which bounds the memory.
SEARCHED = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])  # The levels at which a fault is sought.
USUAL = 8  # The index of the 90% level, which is quoted if it shows the fault.
SLIGHT = 0.03  # A share that is off by less than this is a slight fault.
CLEAR = 3.0  # A gap of this many standard errors is taken to be no chance.


@dataclass(frozen=True)
class Assessment:
    """The calibration statistics of a posterior with d parameters, on B simulations.

    For a calibrated posterior, each of `marginal`, `joint` and `tarp` is uniform on (0, 1).

    Args:
        names: The name of each parameter.
        marginal: The scaled rank of θ* among the draws, [B, d].
        joint: The share of draws with a higher density than θ*, [B], or None if the model has no joint density.
        tarp: The share of draws that lie nearer to a random point than θ* does, [B].
        log_density: The log density of θ*, [B], or None if the model has no joint density.
        gain: The marginal log density of θ* given its own x, minus that given another x, [B, d].
        contraction: 1 minus the posterior's mean variance over the prior's, [d].
        dependence: Two standard normal scores for each pair of parameters, in the upper triangles of [2, d, d]. They
            test the sign and the strength of the draws' dependence.
    """

    names: tuple[str, ...]
    marginal: NDArray[Any]
    joint: NDArray[Any] | None
    tarp: NDArray[Any]
    log_density: NDArray[Any] | None
    gain: NDArray[Any]
    contraction: NDArray[Any]
    dependence: NDArray[Any] | None = None

    @property
    def findings(self) -> list[str]:
        """The faults that were found, such as "overconfident in beta". It is empty if every test passes."""
        level = ALPHA / (3 * len(self.names) + 2)  # There are three tests for each parameter, and two joint ones.
        limit = stats.norm.isf(level / 2)
        found = []
        for name, u in zip(self.names, self.marginal.T, strict=True):
            # Under uniformity u and |2u − 1| both have mean 1/2 and variance 1/12.
            shift, spread = ((values.mean() - 0.5) * np.sqrt(12 * len(u)) for values in (u, np.abs(2 * u - 1)))
            if abs(shift) > max(limit, abs(spread)):
                found.append(bias_finding(u, f"in {name}"))
            elif abs(spread) > limit or _uniformity(u) < level:
                width = width_finding(np.abs(2 * u - 1), f"in {name}", "intervals")
                found.append(width or f"miscalibrated in {name} (its ranks are not uniform)")
        if self.dependence is not None and _dependence_p_value(self.dependence) < ALPHA:
            _, i, j = np.unravel_index(np.abs(self.dependence).argmax(), self.dependence.shape)
            found.append(f"wrong in how {self.names[j]} depends on {self.names[i]}")
        if not found and self.joint is not None and _uniformity(self.joint) < level:
            width = width_finding(self.joint, "jointly", "regions")
            found.append(width or "miscalibrated jointly (the ranks of its density are not uniform)")
        if not found and _uniformity(self.tarp) < level:
            found.append("miscalibrated jointly (TARP)")
        return found

    @property
    def verdict(self) -> str:
        """The findings in one line, with the parameters about which the model has learnt next to nothing."""
        gain = np.clip(np.nan_to_num(self.gain), -10, 10)
        unlearnt = gain.mean(0) <= np.maximum(2 * gain.std(0) / np.sqrt(len(gain)), 0.005)
        parts = self.findings or [f"calibrated, as far as {len(gain):,} simulations can tell"]
        if unlearnt.any():  # A model that ignores x passes every test of calibration.
            parts.append(f"x tells it next to nothing about {', '.join(np.array(self.names)[unlearnt])}")
        return "; ".join(parts)

    def to_dict(self) -> dict[str, Any]:
        """Summarise the assessment for JSON.

        Returns:
            The `verdict`, the joint statistics, and under `parameters` the statistics of each parameter.
        """
        covered, d = central_coverage(self.marginal, LEVELS), len(self.names)
        parameters = {
            name: {
                "sbc_p_value": min(1.0, d * _uniformity(self.marginal[:, j])),  # It is corrected for d tests.
                "coverage": dict(zip(map(str, LEVELS), covered[:, j].tolist(), strict=True)),
                "contraction": float(self.contraction[j]),
            }
            for j, name in enumerate(self.names)
        }
        joint = self.joint
        return {
            "verdict": self.verdict,
            "calibrated": not self.findings,
            "simulations": len(self.marginal),
            "log_density": None if self.log_density is None else float(self.log_density.mean()),
            "contraction": float(self.contraction.mean()),
            "coverage_90": float(central_coverage(self.marginal, 0.9).mean()),
            "joint_coverage": None if joint is None else {str(a): float(np.mean(joint <= a)) for a in LEVELS},
            "joint_p_value": None if joint is None else _uniformity(joint),
            "tarp_p_value": _uniformity(self.tarp),
            "dependence_p_value": None if self.dependence is None else _dependence_p_value(self.dependence),
            "parameters": parameters,
        }


def _uniformity(u: NDArray[Any]) -> float:
    """Return the p-value of the Kolmogorov–Smirnov test that u is uniform on (0, 1)."""
    return float(stats.kstest(u, "uniform").pvalue)


def _dependence_p_value(scores: NDArray[Any]) -> float:
    """Return the p-value of the largest score, corrected for the two tests of each pair."""
    tests = scores.shape[-1] * (scores.shape[-1] - 1)
    return float(min(1, tests * 2 * stats.norm.sf(np.abs(scores).max()))) if tests else 1.0


@partial(compiled, static=(1,))
def _measure(posterior: Posterior, draws: int, seed: Any, theta: Any, other: Any, x: Any) -> dict[str, Any]:
    """Draw for each x, and score its true parameters `theta`, those of an `other` row, and the draws."""
    return score_draws(posterior, jax.random.key(seed), x.centred, draws, jax.numpy.stack([theta, other]))


def assess(posterior: Posterior, theta: Any, x: Any, *, draws: int = 500, seed: int = 0) -> Assessment:
    """Test a posterior's calibration on simulations that it has not seen.

    Args:
        posterior: The trained posterior.
        theta: The true parameters θ*, drawn from the prior, [B, d].
        x: What the simulator made of each, [B, ...].
        draws: The number of posterior draws for each simulation.
        seed: The seed of the draws and of breaking ties.

    Returns:
        The statistics, with their `verdict`.

    Raises:
        UserError: If the shapes do not fit the model, or the draws would be more than 2 × 10⁸ values.
    """
    x = posterior.spec.layout.in_order(x)
    theta, count = as_floats(in_parameter_order(theta, posterior.spec), "theta"), len(values_of(x))
    if theta.shape != (count, len(posterior.names)) or count < 2:
        raise UserError(f"expected theta [{count}, {len(posterior.names)}] with at least 2 rows, got {theta.shape}")
    if count * draws * theta.shape[1] > 2 * 10**8:
        raise UserError(f"{count:,} simulations of {draws:,} draws each are too many; lower eval.simulations or draws")
    x = posterior.accept(x)  # It is checked once here, and not in every chunk.

    # Each row gets a random partner, since in a sorted table the neighbour has nearly the same θ.
    cycle = np.random.default_rng([seed, 3]).permutation(count)
    partner = np.roll(cycle, 1)[np.argsort(cycle)]
    size, others = min(max(POINTS // draws, 1), count), theta[partner]
    chunks = np.arange(math.ceil(count / size) * size).reshape(-1, size) % count
    seeds = np.random.default_rng([seed, 2]).integers(2**31, size=len(chunks))
    measure = partial(_measure, posterior, draws)
    parts = [measure(seeds[i], theta[rows], others[rows], x.take(rows)) for i, rows in enumerate(chunks)]
    found = jax.tree.map(lambda *arrays: np.concatenate(arrays)[:count], *parts)
    samples, joint, log_prob = found["samples"], None, found.get("log_prob")
    if log_prob is not None:
        ranked = -np.nan_to_num(log_prob[..., None], nan=-np.inf)
        joint = spread_ranks(sbc_ranks(ranked[:, 0], ranked[:, 1:], seed=seed + 1), draws, seed + 1)[:, 0]
    with np.errstate(divide="ignore", invalid="ignore"):
        contraction = 1 - samples.var(1, dtype=np.float64, ddof=1).mean(0) / theta.var(0, ddof=1)
        gain = found["marginal"][:, 0] - found["marginal"][np.argsort(partner), 1]
    return Assessment(
        names=posterior.names,
        marginal=spread_ranks(sbc_ranks(theta, samples, seed=seed), draws, seed),
        joint=joint,
        tarp=spread_ranks(np.rint(tarp(theta, samples, seed=seed + 2) * draws), draws, seed + 2),
        log_density=None if log_prob is None else log_prob[:, 0],
        gain=gain,
        contraction=contraction,
        dependence=dependence_scores(theta, samples),
    )


def width_finding(smallest: NDArray[Any], where: str, sets: str) -> str | None:
    """Say whether credible sets are too narrow, too wide or both. Return None if no level is clearly off.

    Args:
        smallest: For each simulation, the level of the smallest set that holds θ*, [B].
        where: Such as "in beta" or "jointly".
        sets: What to call the sets, such as "intervals".
    """
    covered = (smallest <= SEARCHED[:, None]).mean(1)
    gaps = covered - SEARCHED
    gaps[np.abs(gaps) < CLEAR * np.sqrt(SEARCHED * (1 - SEARCHED) / len(smallest))] = 0
    largest = np.abs(gaps).max()
    if not largest:
        return None

    def quoted(i: Any) -> str:
        return f"its {SEARCHED[i]:.0%} {sets} cover {_percent(covered[i], gaps[i])}"

    degree = "slightly " if largest < SLIGHT else ""
    if gaps.min() < 0 < gaps.max():
        return f"{degree}miscalibrated {where} ({quoted(gaps.argmax())}, but {quoted(gaps.argmin())})"
    shown = USUAL if abs(gaps[USUAL]) >= largest / 2 else np.abs(gaps).argmax()
    return f"{degree}{'over' if gaps[shown] < 0 else 'under'}confident {where} ({quoted(shown)})"


def bias_finding(ranks: NDArray[Any], where: str) -> str:
    """Say on which side of θ* the draws lie, from its ranks among them, [B], scaled to (0, 1)."""
    gap = float(ranks.mean()) - 0.5
    degree = "slightly " if abs(gap) < SLIGHT else ""
    bias, side = ("low", "below") if gap > 0 else ("high", "above")
    return f"{degree}biased {bias} {where} ({_percent(0.5 + abs(gap), gap)} of its draws lie {side} the true value)"


def _percent(share: float, gap: float) -> str:
    """Format a share with enough digits to tell it from the nominal one."""
    return f"{share:.1%}" if abs(gap) < SLIGHT else f"{share:.0%}"
