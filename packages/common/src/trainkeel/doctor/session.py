"""Runs a package's commands inside the doctor's worker process."""

import importlib
import io
import shlex
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

from trainkeel.doctor.checks import PLACEHOLDER, Failed
from trainkeel.doctor.frameworks.base import Framework
from trainkeel.doctor.plan import Plan
from trainkeel.training import loop
from trainkeel.training.run import Run

T = TypeVar("T")
Step = Callable[[int], Any]  # Runs the training step of that number, and returns its values.
# A short run logs every step and saves three times.
STEPS = 12
SHORT_RUN = (f"run.steps={STEPS}", "run.log_every=1", "run.save_every=4")


class _Finished(Exception):
    """Leaves a training command before its evaluation, checkpoint and report."""


@dataclass(frozen=True)
class Session:
    """One package on one device, with a folder for all that its commands write."""

    plan: Plan
    framework: Framework
    folder: Path

    def new_folder(self) -> Path:
        """Make an empty folder that no later check reads."""
        return Path(tempfile.mkdtemp(dir=self.folder))

    def arguments(self, command: str, out: Path) -> list[str]:
        """Split a plan's command into arguments, and fill in its placeholders."""
        known = {"out": str(out), "device": self.framework.device}

        def fill(word: str) -> str:
            return PLACEHOLDER.sub(lambda found: known.get(found[1], str(self.folder / found[1])), word)

        return [fill(word) for word in shlex.split(command)]

    def training(self, command: str, out: Path, *overrides: str) -> list[str]:
        """Return the arguments of a short run in `out`, on the session's device unless `overrides` name another."""
        device = f"run.device={self.framework.device}"
        return [*self.arguments(command, out), f"--out={out}", *SHORT_RUN, device, *overrides]

    def call(self, arguments: Sequence[str]) -> None:
        """Run the package's command line in this process, and raise `Failed` unless it exits with 0."""
        main = importlib.import_module(f"{self.plan.module}.__main__").main
        errors = io.StringIO()
        try:
            with redirect_stderr(errors):
                status = main([*arguments, "--debug"])
        finally:
            sys.stderr.write(errors.getvalue())
        if status:
            last = errors.getvalue().strip().rpartition("\n")[2]
            raise Failed(f"exit status {status}: {last.partition(': error: ')[2] or last}")

    def with_trainer(self, command: str, overrides: Sequence[str], use: Callable[[Any, Step], T]) -> T:
        """Start a training command, and return what `use` makes of its trainer and its step.

        `use` takes the place of the loop's steps, so the trainer is set up exactly as it is for a user.
        """
        results: list[T] = []

        def take_over(trainer: loop.Trainer, run: Run, *_: object, **__: object) -> int:
            def step(number: int) -> Any:
                run.seed(number)
                return trainer.step(number)

            results.append(use(trainer, step))
            raise _Finished

        with mock.patch.object(loop, "_train", take_over), suppress(_Finished):
            self.call(self.training(command, self.new_folder(), *overrides))
        if not results:
            raise Failed("the command has ended without a training step")
        return results[0]
