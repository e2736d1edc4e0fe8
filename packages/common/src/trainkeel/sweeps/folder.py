"""A sweep's folder: its plan, its trials' outcomes, and the locks through which several commands share it."""

import dataclasses
import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from trainkeel.errors import UserError
from trainkeel.io.atomic import clear_temporaries, write_json
from trainkeel.io.ownership import is_run_folder, read_manifest
from trainkeel.io.text import read_json
from trainkeel.sweeps.outcomes import Outcome
from trainkeel.sweeps.plan import Plan, Search
from trainkeel.sweeps.space import Range

FORMAT, VERSION = "trainkeel-sweep", 1
PLAN, TABLE, REPORT = "sweep.json", "trials.csv", "report.html"
CONTENTS = (TABLE, REPORT, "outcomes", "logs", "locks", "trial-[0-9]*")  # A new sweep finds none of these.
MALFORMED = (KeyError, TypeError, ValueError, AttributeError)


def trial_name(number: int) -> str:
    """Return the name of a trial's run folder. No text of the user's is a part of any path."""
    return f"trial-{number:03d}"


class SweepFolder:
    """Reads and writes the files of one sweep. Every write is atomic."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def run(self, number: int) -> Path:
        """Return the path of a trial's run folder."""
        return self.path / trial_name(number)

    def log(self, number: int) -> Path:
        """Return the path of the file that takes all that a trial prints."""
        return self.path / "logs" / f"{trial_name(number)}.log"

    def _outcome(self, number: int) -> Path:
        return self.path / "outcomes" / f"{trial_name(number)}.json"

    def _lock(self, number: int, kind: str) -> Path:
        return self.path / "locks" / f"{trial_name(number)}.{kind}"

    def find_plan(self) -> Plan | None:
        """Return the plan, or None if a new sweep may start here. Refuse a folder that belongs to something else."""
        # The plan is written first and looked for last, so a sweep that starts meanwhile is not taken for a stranger.
        taken = [path.name for pattern in CONTENTS for path in sorted(self.path.glob(pattern))]
        if (self.path / PLAN).exists():
            return self.read_plan()
        if is_run_folder(self.path) or read_manifest(self.path):
            raise UserError(f"{self.path} holds a run or a model, and not a sweep; choose another --out")
        if taken:
            raise UserError(f"{self.path} holds {taken[0]} but is not a sweep's folder; choose another --out")
        return None

    def read_plan(self) -> Plan:
        """Return the plan of a sweep that has started."""
        path = self.path / PLAN
        stored = read_json(path)
        if not isinstance(stored, dict) or stored.pop("format", None) != FORMAT:
            raise UserError(f"{path} was not written by trainkeel; choose another --out")
        version = stored.pop("version", None)
        if isinstance(version, int) and version > VERSION:
            raise UserError(f"{path} has format version {version}; this trainkeel reads up to {VERSION}, so upgrade it")
        try:
            space = {key: Range(**each) if isinstance(each, dict) else each for key, each in stored["space"].items()}
            stored.update(space=space, search=stored["search"] and Search(**stored["search"]))
            return Plan(**stored)
        except MALFORMED as error:
            raise UserError(f"{path} is damaged: {error!r:.200}") from error

    def write_plan(self, plan: Plan) -> None:
        """Store the plan. The caller holds `locked`."""
        space = {key: each._asdict() if isinstance(each, Range) else each for key, each in plan.space.items()}
        clear_temporaries(self.path)
        write_json(self.path / PLAN, {"format": FORMAT, "version": VERSION, **dataclasses.asdict(plan), "space": space})

    def read_outcome(self, number: int) -> Outcome | None:
        """Return how a trial has ended, or None if it has not."""
        path = self._outcome(number)
        if not path.exists():
            return None
        stored = read_json(path)
        try:
            return Outcome(**stored | {"curve": [(step, value) for step, value in stored["curve"]]})
        except MALFORMED as error:
            raise UserError(f"{path} is damaged; delete it, and the trial is judged again") from error

    def write_outcome(self, number: int, outcome: Outcome) -> None:
        """Record the end of a trial. The caller holds that trial's claim."""
        write_json(self._outcome(number), dataclasses.asdict(outcome))

    def forget_failures(self, plan: Plan) -> None:
        """Delete the outcomes of the failed trials, so that these run again. The caller holds `locked`."""
        for number in range(len(plan.trials)):
            if (outcome := self.read_outcome(number)) and outcome.status == "failed":
                self._outcome(number).unlink()

    def never_trained(self, plan: Plan) -> bool:
        """Return whether the sweep holds nothing but failures without a run folder, as with a wrong path to the data.

        It may have been stopped before all trials had their turn, but no trial may be running.
        """
        numbers = range(len(plan.trials))
        if any(self.run(number).exists() for number in numbers):
            return False
        statuses = {outcome.status for outcome in map(self.read_outcome, numbers) if outcome}
        return statuses == {"failed"} and not any(map(self._is_claimed, numbers))

    def has_ended(self, plan: Plan) -> bool:
        """Return whether every trial has an outcome."""
        return all(self._outcome(number).exists() for number in range(plan.size))

    def _is_claimed(self, number: int) -> bool:
        if not self._lock(number, "claim").exists():
            return False
        if claim := self.try_lock(number, "claim"):
            claim.close()
        return claim is None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder, and keep other commands from changing its plan or its table. This waits for its turn."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".sweep.lock").open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def try_lock(self, number: int, kind: str) -> IO[bytes] | None:
        """Take one of a trial's locks, or return None if it is taken. It lasts while any process has the file open."""
        path = self._lock(number, kind)
        path.parent.mkdir(exist_ok=True)
        file = path.open("ab")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        return file
