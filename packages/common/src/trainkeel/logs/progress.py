"""Progress: a bar on a terminal or in a notebook's cell, and a line now and then in a log file."""

import logging
import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from trainkeel.notebook.bar import CellBar
from trainkeel.notebook.kernel import notebook_shell

log = logging.getLogger(__name__)


class Progress:
    """A context that shows progress from `start` to `total`. With `show=False`, as on other ranks, it is silent."""

    def __init__(self, title: str, total: int, start: int = 0, unit: str = "steps", show: bool = True) -> None:
        self.title, self.total, self.start, self.unit, self.show = title, total, start, unit, show
        console = Console(stderr=True)
        literal = title.replace("{", "{{").replace("}", "}}")  # A column takes its text for a format.
        columns = TextColumn(literal, markup=False), BarColumn(20), TextColumn("{task.description}", markup=False)
        self._cell = CellBar(title, total) if show and notebook_shell() is not None else None
        self._live = show and console.is_terminal and self._cell is None
        self._interval = 0.1 if self._live else 0.5 if self._cell else 10  # The least seconds between two updates.
        self._unshown: tuple[int, str] | None = None
        # No refresh thread: data workers are forked while the bar is up.
        self._bar = Bar(*columns, console=console, auto_refresh=False, redirect_stdout=False, disable=not self._live)
        self._task = self._bar.add_task("", total=total, completed=start)
        self._began = self._shown = time.monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        elif self._cell:
            self._cell.start()
            self._cell.update(self.start, f"{self.start}/{self.total}")
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._bar.stop()
        elif self._cell:
            if self._unshown:  # The bar stays in the cell, so it must say where the work stopped.
                self._show(*self._unshown)
            self._cell.stop()

    def update(self, done: int, note: str = "") -> None:
        """Report that `done` units are complete. `note` is shown after the speed and the time that is left."""
        self._unshown = done, note
        if self.show and (time.monotonic() - self._shown >= self._interval or done >= self.total):
            self._show(done, note)

    def _show(self, done: int, note: str) -> None:
        self._shown = now = time.monotonic()
        self._unshown = None
        rate = (done - self.start) / max(now - self._began, 1e-9)
        left = timedelta(seconds=round((self.total - done) / rate)) if rate else "?"
        text = f"{done}/{self.total}  {rate:.1f} {self.unit}/s  {left} left  {note}".rstrip()
        if self._live:
            self._bar.update(self._task, completed=done, description=text, refresh=True)
        elif self._cell:
            self._cell.update(done, text)
        else:
            log.info("%s %s", self.title, text)
