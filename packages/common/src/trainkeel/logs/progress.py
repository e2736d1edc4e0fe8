"""Progress on standard error: a bar on a terminal, and a line now and then in a log file."""

import logging
import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

log = logging.getLogger(__name__)


class Progress:
    """A context that shows progress from `start` to `total`. With `show=False`, as on other ranks, it is silent."""

    def __init__(self, title: str, total: int, start: int = 0, unit: str = "steps", show: bool = True) -> None:
        self.title, self.total, self.start, self.unit, self.show = title, total, start, unit, show
        console = Console(stderr=True)
        literal = title.replace("{", "{{").replace("}", "}}")  # A column takes its text for a format.
        columns = TextColumn(literal, markup=False), BarColumn(20), TextColumn("{task.description}", markup=False)
        self._live = show and console.is_terminal
        # No refresh thread: data workers are forked while the bar is up.
        self._bar = Bar(*columns, console=console, auto_refresh=False, redirect_stdout=False, disable=not self._live)
        self._task = self._bar.add_task("", total=total, completed=start)
        self._began = self._shown = time.monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._bar.stop()

    def update(self, done: int, note: str = "") -> None:
        """Report that `done` units are complete. `note` is shown after the speed and the time that is left."""
        now = time.monotonic()
        if not self.show or (now - self._shown < (0.1 if self._live else 10) and done < self.total):
            return
        self._shown = now
        rate = (done - self.start) / max(now - self._began, 1e-9)
        left = timedelta(seconds=round((self.total - done) / rate)) if rate else "?"
        text = f"{done}/{self.total}  {rate:.1f} {self.unit}/s  {left} left  {note}".rstrip()
        if self._live:
            self._bar.update(self._task, completed=done, description=text, refresh=True)
        else:
            log.info("%s %s", self.title, text)
