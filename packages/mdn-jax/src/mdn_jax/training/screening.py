"""Finds the columns of x that show a trace of θ, so that the networks need not learn to ignore the others.

A column is kept if its level or its spread depends on θ, if its correlation with another column does, or if it
depends on a column that is kept. All tests work on normal scores of ranks, so outliers do not sway them.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

# The chance that one family of tests keeps any column that is mere noise. One such column brings in all its relatives.
FALSE_ALARMS = 0.001
MAX_ROWS = 20_000
BINS = 8  # Each parameter is also cut into this many bins, which shows dependence that is not monotonic.
MAX_PAIRED_PARAMETERS, MAX_PAIRED_COLUMNS = 20, 500  # Beyond these, products of pairs are not tested.


def informative_columns(theta: NDArray[Any], x: NDArray[Any]) -> NDArray[np.bool_]:
    """Say which columns of x [N, p] to keep, given θ [N, d]. If no test finds anything, all are kept."""
    t, z = _normal_scores(theta[:MAX_ROWS]), _normal_scores(x[:MAX_ROWS])
    smooth = _level_and_spread(t)
    bins = np.floor(special.ndtr(t) * BINS)[..., None] == np.arange(BINS)
    first, second = np.triu_indices(min(t.shape[1], MAX_PAIRED_PARAMETERS), 1)
    causes = np.column_stack([smooth, bins.reshape(len(t), -1), t[:, first] * t[:, second]])
    effects = _level_and_spread(z)
    kept = _correlated(effects, causes).reshape(2, -1).any(0)
    if z.shape[1] <= MAX_PAIRED_COLUMNS:
        kept |= _pairs_that_depend(z, smooth)
    while kept.any():
        grown = kept | _correlated(effects, effects[:, np.tile(kept, 2)]).reshape(2, -1).any(0)
        if (grown == kept).all():
            return np.asarray(kept)
        kept = grown
    return np.ones(len(kept), bool)


def _normal_scores(table: NDArray[Any]) -> Any:
    ranks = stats.rankdata(table, axis=0, nan_policy="omit")
    return np.nan_to_num(special.ndtri(ranks / (np.isfinite(ranks).sum(0) + 1)))


def _level_and_spread(z: NDArray[Any]) -> NDArray[Any]:
    return np.column_stack([z, np.abs(z)])


def _standardised(table: NDArray[Any]) -> Any:
    return (table - table.mean(0)) / np.maximum(table.std(0), 1e-6)


def _significant(scores: NDArray[Any]) -> Any:
    """Say for each row of standard normal scores whether any stands out, after Bonferroni's correction."""
    return (np.abs(scores) > stats.norm.isf(FALSE_ALARMS / 2 / scores.size)).reshape(len(scores), -1).any(1)


def _correlated(effects: NDArray[Any], causes: NDArray[Any]) -> Any:
    """Say which columns of `effects` are correlated with any column of `causes`."""
    return _significant(_standardised(effects).T @ _standardised(causes) / np.sqrt(len(causes)))


def _pairs_that_depend(z: NDArray[Any], causes: NDArray[Any]) -> Any:
    """Say which columns of z have a product with another column that is correlated with any of `causes`."""
    z, scores = _standardised(z).astype(np.float32), []
    for cause in _standardised(causes).T.astype(np.float32):
        # The variance is summed term by term, since a column's own spread may depend on the cause.
        weighted = z * cause[:, None]
        scores.append(weighted.T @ z / np.sqrt(np.square(weighted).T @ np.square(z) + 1e-6))
    return _significant(np.stack(scores, -1))
