"""The checks that follow from a plan, and their outcomes."""

import re
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from trainkeel.doctor.plan import PLAN, Plan
from trainkeel.errors import UserError

KINDS = ("train", "verbs", "agreement", "bf16", "graphs", "resume", "speed", "compile")
PLACEHOLDER = re.compile(r"\{([\w-]+)\}")


class Check(NamedTuple):
    """One row of the table."""

    kind: str
    subject: str = ""  # The name of a trainer or a verb in the plan.
    needs: tuple[str, ...] = ()  # The trainers and verbs whose folders it reads.

    @property
    def fills_folder(self) -> bool:
        """Whether later checks may read the folder that is named after the subject."""
        return self.kind in ("train", "verbs")


START = Check("start")  # Every new process first imports the framework and opens the device.


class Outcome(NamedTuple):
    """How a check has ended."""

    status: Literal["passed", "failed", "skipped", "unfinished"]
    detail: str
    seconds: float = 0.0
    log: str = ""  # The end of what a failed check has printed.


class Failed(Exception):
    """A check has found a wrong result. The message says what is wrong."""


class Skipped(Exception):
    """A check does not apply. The message says why."""


def list_checks(plan: Plan, kinds: Collection[str]) -> list[Check]:
    """Return a plan's checks of these kinds, and the checks whose folders they read, in the order of running."""
    checks = sorted(_all_checks(plan), key=lambda check: KINDS.index(check.kind))
    filled: set[str] = set()
    for check in checks:
        if unknown := sorted(set(check.needs) - filled):
            raise UserError(f"{PLAN}: {check.subject} uses {{{unknown[0]}}}, which is no earlier trainer or verb")
        if check.fills_folder:
            filled.add(check.subject)
    chosen: list[Check] = []
    for check in reversed(checks):
        if check.kind in kinds or (check.fills_folder and any(check.subject in later.needs for later in chosen)):
            chosen.append(check)
    return chosen[::-1]


def _all_checks(plan: Plan) -> Iterator[Check]:
    for name, trainer in plan.trainers.items():
        needs = _folders_in(trainer.command)
        yield Check("train", name, needs)
        for kind in trainer.checks:
            yield Check(kind, name, (*needs, name) if kind == "resume" else needs)
        if trainer.cuda_graph:
            yield Check("graphs", name, needs)
        if trainer.mid:
            yield Check("speed", name, _folders_in(trainer.mid))
    for name, verb in plan.verbs.items():
        yield Check("verbs", name, _folders_in(verb.command))
        if verb.cuda_graph:
            yield Check("graphs", name, _folders_in(verb.command))


def _folders_in(command: str) -> tuple[str, ...]:
    return tuple(name for name in PLACEHOLDER.findall(command) if name not in ("out", "device"))
