"""Takes one package through its checks, and keeps their outcomes."""

import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from threading import Event

from trainkeel.doctor.checks import KINDS, START, Check, Outcome, list_checks
from trainkeel.doctor.plan import read_plan
from trainkeel.doctor.worker_process import WorkerProcess
from trainkeel.errors import UserError

log = logging.getLogger(__name__)
# After these seconds, a check counts as hanging.
LIMITS = dict.fromkeys((START.kind, *KINDS), 180.0) | {"compile": 600.0}
# On an accelerator, a whole examination ends after these seconds, which leaves time to clean up within 8 minutes.
TOTAL_SECONDS = 465.0


@dataclass(frozen=True)
class Request:
    """What the examinations of all packages share."""

    kinds: Collection[str]  # The kinds of checks that the user has named. Without any, the defaults apply.
    device: str
    environment: Mapping[str, str]
    began: float = field(default_factory=time.monotonic)
    cancelled: Event = field(default_factory=Event)


class Examination:
    """One package's checks. A package that cannot start has a single outcome, which says why.

    Args:
        name: The package's command.
        path: Its plan.
        folder: The folder for what it writes.
        request: The user's choices.

    Attributes:
        outcomes: The outcome of each check so far.
        libraries: The modules that the package needs.
        device: The device that the package computes on, once it has started.
    """

    def __init__(self, name: str, path: Path, folder: Path, request: Request) -> None:
        self.name, self._folder, self._request = name, folder, request
        self.outcomes: dict[Check, Outcome] = {}
        self.libraries: list[str] = []
        self.device: str | None = None
        self._worker: WorkerProcess | None = None
        self._pending: list[Check] = []
        try:
            self._plan = read_plan(path)
            checks = list_checks(self._plan, request.kinds or KINDS)
        except (UserError, OSError) as error:
            self.outcomes[START] = Outcome("failed", str(error))
            return
        self.libraries = [self._plan.libraries.framework, *self._plan.libraries.requires]
        if missing := [module for module in self.libraries if find_spec(module.partition(".")[0]) is None]:
            self.outcomes[START] = Outcome("skipped", f"not installed: {', '.join(missing)}")
        else:
            self._pending = [START, *checks]

    def run(self, kinds: Collection[str], deadline: float) -> None:
        """Run the pending checks of these kinds, and give up those that have not ended by the monotonic `deadline`."""
        while self._pending and self._pending[0].kind in kinds and not self._request.cancelled.is_set():
            check = self._pending.pop(0)
            reason = self._reason_to_skip(check)
            outcome = Outcome("skipped", reason) if reason else self._attempt(check, deadline)
            if self._request.cancelled.is_set():  # An interrupted check has not failed.
                break
            self.outcomes[check] = outcome
            log.info("%s: %s", " ".join(filter(None, (self.name, check.kind, check.subject))), outcome.status)
            if check == START and outcome.status != "passed":
                self._pending.clear()
        if all(map(self._reason_to_skip, self._pending)):
            self.close()

    def close(self) -> None:
        """End the worker. The next check starts a new one."""
        if self._worker:
            self._worker.close()
            self._worker = None

    def _reason_to_skip(self, check: Check) -> str | None:
        for earlier, outcome in self.outcomes.items():
            if earlier.fills_folder and earlier.subject in check.needs and outcome.status != "passed":
                return f"it needs the row {earlier.kind} {earlier.subject}, which has not passed"
        is_slow = check.kind == "compile" and self.device == "cpu" and self._plan.libraries.framework == "torch"
        if is_slow and not self._request.kinds:
            return "it takes minutes on a CPU; --check compile runs it"
        return None

    def _attempt(self, check: Check, deadline: float) -> Outcome:
        out_of_time = Outcome("unfinished", "not started, since the 8 minutes were spent")
        if time.monotonic() >= deadline:
            return out_of_time
        if self._worker is None and check != START and (restart := self._attempt(START, deadline)).status != "passed":
            return restart if restart.status == "failed" else out_of_time
        if self._worker is None:
            self._worker = WorkerProcess(self._plan, self._request.device, self._folder, self._request.environment)
        limit, left = LIMITS[check.kind], deadline - time.monotonic()
        outcome = self._worker.ask(check, min(limit, left), self._request.cancelled)
        self.device = self._worker.device or self.device
        if outcome is None or outcome.status == "failed":
            self.close()  # After a CUDA error, every later call in the same process fails too.
        if outcome is None and left < limit:
            return Outcome("unfinished", "still running when the 8 minutes were spent", left)
        return outcome or Outcome("failed", f"no answer within {limit:.0f} s", limit)
