"""Deciding when something is due."""

from collections.abc import Mapping
from typing import Any


class Every:
    """Called with a step, says how many periods have ended since it last said so. The first call gives 1.

    The period may be a fraction: with 0.5, two are due per step. With 0 or None, none is ever due.
    """

    def __init__(self, every: float | None) -> None:
        if every is not None and not every >= 0:
            raise ValueError(f"the period must not be negative, got {every}")
        self._every = every
        self._mark: float | None = None

    def __call__(self, step: float) -> int:
        if not self._every:
            return 0
        if self._mark is None:
            self._mark = float(step)
            return 1
        due = int((step - self._mark) / self._every)
        if due <= 0:
            return 0
        self._mark += float(due * self._every)  # Not to `step`: the remainder counts towards the next period.
        return due

    def state_dict(self) -> dict[str, Any]:
        return {"mark": self._mark}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._mark = state["mark"]


class Once:
    """True on the first call only."""

    def __init__(self) -> None:
        self._called = False

    def __call__(self) -> bool:
        first, self._called = not self._called, True
        return first

    def state_dict(self) -> dict[str, Any]:
        return {"called": self._called}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._called = state["called"]
