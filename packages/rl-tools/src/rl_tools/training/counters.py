"""Counters that say when something is due."""

from collections.abc import Mapping
from typing import Any


class Every:
    """Counts the periods that have ended between calls.

    Args:
        every: The period, in steps. It may be a fraction: with 0.5, two are due per step. With 0 or None, nothing is
            ever due.

    Raises:
        ValueError: If the period is negative.

    Example:
        >>> due = Every(10)
        >>> [due(step) for step in (0, 5, 10, 35)]
        [1, 0, 1, 2]
    """

    def __init__(self, every: float | None) -> None:
        if every is not None and not every >= 0:
            raise ValueError(f"the period must not be negative, got {every}")
        self._every = every
        self._mark: float | None = None

    def __call__(self, step: float) -> int:
        """Advance to a step.

        Args:
            step: The present step.

        Returns:
            The number of periods that have ended and were not yet reported. The first call returns 1.
        """
        if not self._every:
            return 0
        if self._mark is None:
            self._mark = float(step)
            return 1
        due = max(0, int((step - self._mark) / self._every))
        self._mark += float(due * self._every)  # The remainder up to `step` counts towards the next period.
        return due

    def state_dict(self) -> dict[str, Any]:
        """Get the state for a checkpoint.

        Returns:
            A mapping that JSON can store.
        """
        return {"mark": self._mark}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state.

        Args:
            state: A result of `state_dict`.
        """
        self._mark = state["mark"]


class Once:
    """A flag that is true on the first call only."""

    def __init__(self) -> None:
        self._called = False

    def __call__(self) -> bool:
        """Use up the flag.

        Returns:
            True on the first call, and False afterwards.
        """
        first, self._called = not self._called, True
        return first

    def state_dict(self) -> dict[str, Any]:
        """Get the state for a checkpoint.

        Returns:
            A mapping that JSON can store.
        """
        return {"called": self._called}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state.

        Args:
            state: A result of `state_dict`.
        """
        self._called = state["called"]
