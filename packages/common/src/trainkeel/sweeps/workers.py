"""Runs the trials that no other command has claimed, and records how each of them ends."""

import dataclasses
import logging
import signal
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

from trainkeel.io.text import read_json
from trainkeel.notebook.bar import CellBar
from trainkeel.notebook.kernel import notebook_shell
from trainkeel.signals import Signals
from trainkeel.sweeps import outcomes
from trainkeel.sweeps.devices import Environment
from trainkeel.sweeps.folder import SweepFolder, trial_name
from trainkeel.sweeps.outcomes import Outcome
from trainkeel.sweeps.plan import Plan
from trainkeel.sweeps.search import Pruner, suggest
from trainkeel.sweeps.training_command import TrainingCommand
from trainkeel.sweeps.trial_process import TrialProcess

log = logging.getLogger(__name__)
POLL_SECONDS = 0.05
LOOK_AGAIN_SECONDS = 1.0  # How long an idle worker waits before it asks the file system again.
KILLED = {-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, 128 + signal.SIGTERM, 128 + signal.SIGINT}


def _starts_allowed(status: int) -> int:
    """Return how often a trial may end with this exit status before it counts as failed.

    Whatever kills a sweep may reach a trial, or one of its data workers, a moment earlier. That must not be recorded as
    a failure. Bad input needs no second try.
    """
    if status in KILLED:
        return 4
    return 1 if status == 2 else 2


@dataclass
class _Running:
    number: int
    claim: IO[bytes]
    process: TrialProcess
    pruner: Pruner | None


class Workers:
    """Keeps one trial running in each of the given environments, until none is left for this command.

    Attributes:
        shared: Whether another command still had a trial when this one last looked.
    """

    def __init__(
        self, folder: SweepFolder, plan: Plan, command: TrainingCommand, environments: Sequence[Environment]
    ) -> None:
        self.folder, self.plan, self.command, self.environments = folder, plan, command, environments
        self.shared = False
        self._size = plan.size
        self._running: dict[int, _Running] = {}  # By worker.
        self._outcomes: dict[int, Outcome] = {}
        self._out_of_time: set[int] = set()
        self._exits: Counter[tuple[int, int]] = Counter()  # By trial and exit status.
        # A terminal gets a line for each trial instead. A notebook shows no such lines.
        self._bar = None if notebook_shell() is None else CellBar(folder.path.name, self._size)

    def run(self) -> int | None:
        """Run the trials. After Ctrl-C or SIGTERM, let those that are running save, and return that signal's number."""
        look_at = 0.0
        with Signals() as signals:
            try:
                while True:
                    if self._watch(stopping=bool(signals.received)):
                        look_at = 0.0
                    if signals.received:
                        if not self._running:
                            return signals.received[0]
                    elif len(self._running) < len(self.environments) and time.monotonic() >= look_at:
                        worth_waiting = self._start_trials()
                        if self._bar:
                            self._bar.update(len(self._outcomes), f"{len(self._outcomes)}/{self._size} trials")
                        if not worth_waiting and not self._running:
                            return None
                        look_at = time.monotonic() + LOOK_AGAIN_SECONDS
                    time.sleep(POLL_SECONDS)
            finally:
                for worker in list(self._running):
                    self._release(worker)

    def _start_trials(self) -> bool:
        """Give each idle worker the next trial that is free. Return whether waiting could free another one."""
        window = self.plan.search.parallel if self.plan.search else self._size
        first_open, lingering = None, False
        self.shared = False
        for number in range(self._size):
            if len(self._running) == len(self.environments):
                return True
            if first_open is not None and number >= first_open + window:
                return self.shared or lingering
            if self._has_ended(number):
                continue
            if number not in self._out_of_time and all(number != each.number for each in self._running.values()):
                if (claim := self.folder.try_lock(number, "claim")) is None:
                    self.shared = True
                elif self._has_ended(number):  # Another command has just ended it.
                    claim.close()
                    continue
                elif not self._start(number, claim):
                    claim.close()
                    lingering = True
            if first_open is None:
                first_open = number
        return lingering

    def _has_ended(self, number: int) -> bool:
        if number not in self._outcomes and (outcome := self.folder.read_outcome(number)):
            self._outcomes[number] = outcome
        return number in self._outcomes

    def _start(self, number: int, claim: IO[bytes]) -> bool:
        """Start a claimed trial. Return False if the process that a killed sweep started for it has not yet gone."""
        if (alive := self.folder.try_lock(number, "alive")) is None:
            return False
        with alive:
            self._plan_up_to(number)
            settings, run = self.plan.trials[number], self.folder.run(number)
            pruner = Pruner(self.plan, self._history(number), run) if self.plan.search else None
            worker = min(set(range(len(self.environments))) - self._running.keys())
            command = self.command.for_trial(settings, run)
            process = TrialProcess(command, self.environments[worker], self.folder.log(number), alive)
            self._running[worker] = _Running(number, claim, process, pruner)
        shown = " ".join(f"{key}={value}" for key, value in settings.items())
        log.info("%s %s: %s", trial_name(number), "continues" if run.exists() else "starts", shown)
        return True

    def _history(self, number: int) -> list[Outcome]:
        """Return the outcomes that the search may use for a trial, whatever others are already known."""
        assert self.plan.search is not None
        return [self._outcomes[earlier] for earlier in range(number - self.plan.search.parallel + 1)]

    def _plan_up_to(self, number: int) -> None:
        """Have the search choose the settings of this trial and of all before it, unless another command has."""
        if number < len(self.plan.trials):
            return
        with self.folder.locked():
            plan = self.folder.read_plan()
            while len(plan.trials) <= number:
                settings = suggest(plan, self._history(len(plan.trials)))
                plan = dataclasses.replace(plan, trials=[*plan.trials, settings])
                self.folder.write_plan(plan)
            self.plan = plan

    def _watch(self, stopping: bool) -> bool:
        """Prune trials, and deal with those whose process has ended. Return whether any of that has happened."""
        changed = False
        for worker, trial in list(self._running.items()):
            status = trial.process.poll()  # The log is read after this, so that all rows of an ended run are judged.
            if trial.number not in self._outcomes and trial.pruner and (verdict := trial.pruner.verdict()):
                self._record(trial.number, verdict)
                changed = True
            ended = trial.number in self._outcomes
            if status is None:
                if stopping or ended:
                    trial.process.stop()
                continue
            if status == 0 and not ended:
                self._conclude(trial.number)
            elif not ended and not stopping:
                self._count_failure(trial, status)
            self._release(worker)
            changed = True
        return changed

    def _conclude(self, number: int) -> None:
        run = self.folder.run(number)
        results = run / "results.json"
        if results.exists() and read_json(results).get("status") in ("out of time", "interrupted"):
            self._out_of_time.add(number)
            log.info("%s is out of time", trial_name(number))
            return
        outcome = outcomes.finished(run)
        if self.plan.search and outcome.value is None:
            outcome = outcomes.failed(run, f"it logged no finite value of {self.plan.config['run.best_metric']}")
        self._record(number, outcome)

    def _count_failure(self, trial: _Running, status: int) -> None:
        self._exits[trial.number, status] += 1
        if self._exits[trial.number, status] >= _starts_allowed(status):
            self._record(trial.number, outcomes.failed(self.folder.run(trial.number), trial.process.error()))
        else:
            log.info("%s has stopped, and is tried again: %s", trial_name(trial.number), trial.process.error())

    def _record(self, number: int, outcome: Outcome) -> None:
        self.folder.write_outcome(number, outcome)
        self._outcomes[number] = outcome
        if outcome.status == "failed":
            log.warning("%s failed: %s (see %s)", trial_name(number), outcome.error, self.folder.log(number))
        else:
            score = "" if outcome.value is None else f", with {outcome.metric} {outcome.value:.5g}"
            log.info("%s %s at step %d%s", trial_name(number), outcome.status, outcome.step, score)

    def _release(self, worker: int) -> None:
        trial = self._running.pop(worker)
        trial.process.close()
        trial.claim.close()
