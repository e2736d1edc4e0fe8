"""Puts a failed calibration test into words, with the figure that shows the fault."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

LEVELS = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])
USUAL = 8  # The index of the 90% level, which is quoted if it shows the fault.
SLIGHT = 0.03  # A share that is off by less than this is a slight fault.
CLEAR = 3.0  # A gap of this many standard errors is taken to be no chance.


def width_finding(smallest: NDArray[Any], where: str, sets: str) -> str | None:
    """Say whether credible sets are too narrow, too wide or both. Return None if no level is clearly off.

    Args:
        smallest: For each simulation, the level of the smallest set that holds θ*, [B].
        where: Such as "in beta" or "jointly".
        sets: What to call the sets, such as "intervals".
    """
    covered = (smallest <= LEVELS[:, None]).mean(1)
    gaps = covered - LEVELS
    gaps[np.abs(gaps) < CLEAR * np.sqrt(LEVELS * (1 - LEVELS) / len(smallest))] = 0
    largest = np.abs(gaps).max()
    if not largest:
        return None

    def quoted(i: Any) -> str:
        return f"its {LEVELS[i]:.0%} {sets} cover {_percent(covered[i], gaps[i])}"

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
