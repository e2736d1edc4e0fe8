"""Marks the phases of a training step, such as the wait for data, so that `run.profile` can time them."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Literal

Phase = Literal["data wait", "step", "device wait", "evaluation", "checkpoint"]
recording: ContextVar["Timeline | None"] = ContextVar("timeline", default=None)
_NOTHING = nullcontext()


def phase(name: Phase) -> AbstractContextManager[object]:
    """Mark a block as one phase of the loop. This does nothing unless the present step is being profiled."""
    timeline = recording.get()
    return _NOTHING if timeline is None else timeline.record(name)


class Timeline:
    """The phases that have run, by the host's clock.

    Args:
        annotate: Returns a context that marks a phase in a framework's own trace.

    Attributes:
        spans: The name, the start and the length of each phase, in seconds.
        seconds: The total for each name. A phase inside the step does not count towards the step.
    """

    def __init__(self, annotate: Callable[[str], AbstractContextManager[object]] = nullcontext) -> None:
        self.spans: list[tuple[Phase, float, float]] = []
        self.seconds: dict[str, float] = {}
        self._annotate = annotate
        self._open: Phase | None = None

    @contextmanager
    def record(self, name: Phase) -> Iterator[None]:
        outer = self._open
        if outer not in (None, "step"):  # Whatever an evaluation loads is a part of the evaluation.
            yield
            return
        self._open, began = name, time.perf_counter()
        try:
            with self._annotate(name):
                yield
        finally:
            self._open, length = outer, time.perf_counter() - began
            self.spans.append((name, began, length))
            self.seconds[name] = self.seconds.get(name, 0.0) + length
            if outer is not None:
                self.seconds[outer] = self.seconds.get(outer, 0.0) - length
