"""The horizontal axis of the curves: steps, training time or a logged counter."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trainkeel.errors import UserError, suggestion
from trainkeel.report.runs import RunRecord

SPEED = "time/steps_per_second"
Points = NDArray[np.float64]  # [n, 2], each row an x and a y.


def check_axis(against: str, runs: Sequence[RunRecord]) -> None:
    """Refuse an axis that no run has logged, or a value that is no counter."""
    if against == "step":
        return
    readings = [_readings(against, run) for run in runs]
    if not any(map(len, readings)):
        if against == "time":
            raise UserError(f"cannot plot against time: no run has logged {SPEED}")
        names = sorted({name for run in runs for row in run.rows for name in row} | {"step", "time"})
        raise UserError(f"cannot plot against {against}: no run has logged it; {suggestion(against, names)}")
    for run, points in zip(runs, readings, strict=True):
        if (np.diff(points[:, 1]) < 0).any():
            raise UserError(f"cannot plot against {against}: it is no counter, since it falls in {run.name}")


def shared_axis(against: str, runs: Sequence[RunRecord]) -> str:
    """Return the axis for runs that are drawn together: the step, if one of them lacks the axis that was asked for."""
    return against if all(len(_readings(against, run)) for run in runs if run.rows) else "step"


def axis_label(against: str) -> str:
    return "seconds of training" if against == "time" else against


def series(name: str, run: RunRecord, against: str) -> Points:
    """Return a metric's points. A counter is interpolated for the rows that lack it."""
    points = _logged(name, run)
    if against != "step" and len(points):
        steps, counts = _readings(against, run).T
        points[:, 0] = np.interp(points[:, 0], steps, counts, left=np.nan, right=np.nan)
    return points[np.isfinite(points[:, 0])]


def _logged(name: str, run: RunRecord) -> Points:
    pairs = [(row["step"], row[name]) for row in run.rows if isinstance(row.get(name), int | float)]
    return np.array(pairs, np.float64).reshape(-1, 2)


def _readings(against: str, run: RunRecord) -> Points:
    """Return the steps at which the axis has a known value, with those values."""
    if against != "time":
        return _logged(against, run)
    # The logged speeds leave out evaluations, saves and the time between two starts, and every release has them.
    speeds = _logged(SPEED, run)
    steps, speed = speeds[speeds[:, 1] > 0].T
    return np.stack([steps, np.cumsum(np.diff(steps, prepend=0) / speed)], axis=1)
