"""Turns Ctrl-C and SIGTERM into an orderly stop of the run."""

import os
import signal
import threading
from contextlib import suppress
from contextvars import ContextVar
from typing import Literal, Self

from trainkeel.errors import RunError

_current: ContextVar["Signals | None"] = ContextVar("signals", default=None)  # The handler of this thread's run.


class Interrupted(KeyboardInterrupt):
    """A signal has ended an evaluation on every rank. The training state is intact and can be saved."""


class WorkerLost(RunError):
    """A process that loads data has died."""


class Signals:
    """A context that records SIGINT and SIGTERM in `received`. A second Ctrl-C interrupts at once.

    Attributes:
        mode: What else the first signal does. With `wait` it does nothing, with `abort` it raises KeyboardInterrupt,
            and with `interrupt` it raises `Interrupted`. With `agree`, all ranks raise `Interrupted` when they next
            exchange results.
        fault: An error that left the state intact, so that the run can save and stop as it does for a signal.
    """

    def __init__(self) -> None:
        self.received: list[int] = []
        self.mode: Literal["wait", "abort", "interrupt", "agree"] = "wait"
        self.fault: RunError | None = None

    def __enter__(self) -> Self:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self._previous = {number: signal.signal(number, self._note) for number in numbers}
        self._outer = _current.get()
        _current.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _current.set(self._outer)
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if self.mode == "abort" or (number == signal.SIGINT and number in self.received):
            raise KeyboardInterrupt
        self.received.append(number)
        if len(self.received) == 1:
            with suppress(OSError):  # Ctrl-C also ends the `tee` that was reading.
                # This bypasses logging, whose lock the interrupted code may hold.
                os.write(2, b"\nstopping after this step, with a checkpoint\n")
        if self.mode == "interrupt":
            self.mode = "wait"  # A further signal must not cut the cleaning up short.
            raise Interrupted


def wants_interruption() -> bool:
    """Return whether this rank has had a signal during work that all ranks may leave together."""
    signals = _current.get()
    return signals is not None and signals.mode == "agree" and bool(signals.received)


def stop_after_this_step(fault: RunError) -> bool:
    """Ask the run in progress to save and then raise `fault`. Return False if there is no run."""
    if (signals := _current.get()) is not None:
        signals.fault = fault
    return signals is not None
