"""Chooses, on the validation rows, which networks of an ensemble make the posterior and how much each counts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy import special

from mdn_jax.distributions.tempering import Reweighted
from mdn_jax.models.posterior import Posterior
from mdn_jax.runtime.compiling import compiled

LEAST_SHARE = 0.1  # A network whose share is below this fraction of the largest is left out.
POWERS = np.array([0, 0.25, 0.5, 0.75, 0.9, 1])  # The powers of the likelihood that are compared.
ROWS, DRAWS = 1000, 255  # The comparison uses up to so many validation rows, with so many draws for each.
CLEAR = 2.0  # The likelihood makes draws slow, so it has to gain this many standard errors.


def stacking_shares(log_probs: dict[str, NDArray[Any]]) -> dict[str, float]:
    """Return the shares of the mixture that validates best, from each network's log densities of the same rows."""
    table = np.nan_to_num(np.array(list(log_probs.values()), np.float64), nan=-1e30, neginf=-1e30)
    shares = np.full(len(table), 1 / len(table))
    for _ in range(100):  # This is EM, with a few rows' worth of a pull towards equal shares.
        counts = special.softmax(table + np.log(shares)[:, None], 0).sum(1) + 1
        shares = counts / counts.sum()
    shares[shares < LEAST_SHARE * shares.max()] = 0
    return {name: float(share / shares.sum()) for name, share in zip(log_probs, shares, strict=True) if share}


def likelihood_power(posterior: Posterior, t: NDArray[Any], x: NDArray[Any]) -> tuple[float, float]:
    """Return the best power of a posterior's likelihood, and its gain in log density over power 0.

    The gain is estimated as in InfoNCE: the true θ joins the networks' draws in estimating the normalising constant.
    That caps it at log(DRAWS + 1), and it cannot see what the likelihood does where the networks never draw.

    Args:
        posterior: It must hold the likelihood at a power of 1.
        t: The validation rows' scaled θ, [N, d].
        x: Their centred observations, [N, ...].
    """
    log_ratios = np.asarray(_log_ratios(posterior, t[:ROWS], x[:ROWS]), np.float64)
    scaled = POWERS[:, None, None] * np.nan_to_num(log_ratios, nan=-1e30, posinf=-1e30, neginf=-1e30)
    gains = scaled[..., 0] - special.logsumexp(scaled, -1) + np.log(DRAWS + 1)  # [powers, rows]
    gains = np.maximum(gains, -np.log(DRAWS + 1))  # One row in a tail must not decide for all.
    best = int(gains.mean(1).argmax())
    gain, error = gains[best].mean(), gains[best].std() / np.sqrt(gains.shape[1])
    return float(POWERS[best]) if gain > CLEAR * error else 0.0, float(gain)


@compiled
def _log_ratios(posterior: Posterior, t: Array, x: Array) -> Any:
    """Return the log of the likelihood's posterior over the networks', at θ and at draws from those, [N, 1 + DRAWS]."""

    def one(job: tuple[Reweighted, Array, Array]) -> Array:
        density, true, key = job
        return density.score(jnp.concatenate([true[None], density.proposal.sample(key, DRAWS)])).log_ratio

    return jax.lax.map(one, (posterior._density(x), t, jax.random.split(jax.random.key(0), len(t))))
