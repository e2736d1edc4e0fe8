"""The check that a run which is killed with SIGKILL continues bit for bit."""

import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from trainkeel.checkpoints.checkpoint import ABOUT
from trainkeel.checkpoints.opening import open_checkpoint
from trainkeel.doctor.checks import Failed
from trainkeel.doctor.session import STEPS, Session
from trainkeel.io.atomic import sha256
from trainkeel.logs.metrics import read_metrics

KILLED_AT = STEPS - 1  # Some steps have been logged since the last checkpoint, which may still be being written.
METADATA = (ABOUT, "manifest.json")  # These hold the steps' timings, or a checksum of them.


def check_resume(session: Session, name: str) -> str:
    """Kill a run, continue it, and compare its logs and its last checkpoint with those of an undisturbed run."""
    module, command, killed = session.plan.module, session.plan.trainers[name].command, session.new_folder()
    on_accelerator = session.framework.is_accelerator
    overrides = ["run.deterministic=true"] if on_accelerator else []
    arguments = session.training(command, killed, *overrides)
    victim = ["trainkeel.doctor.victim", str(KILLED_AT), module, *arguments]
    if on_accelerator:
        # Libraries read some of their settings only once, so each deterministic run gets a new process.
        straight = session.new_folder()
        with ThreadPoolExecutor(1) as pool:
            undisturbed = pool.submit(_run_module, [module, *session.training(command, straight, *overrides)], 0)
            _run_module(victim, -signal.SIGKILL)
            saved = open_checkpoint(killed, "last").step
            _run_module([module, *arguments], 0)
            undisturbed.result()
    else:
        straight = session.folder / name
        _run_module(victim, -signal.SIGKILL)
        saved = open_checkpoint(killed, "last").step
        session.call(arguments)
    _require_same(killed, straight)
    return f"killed at step {KILLED_AT}, bit for bit from step {saved}"


def _run_module(arguments: Sequence[str], expected_status: int) -> None:
    done = subprocess.run([sys.executable, "-m", *arguments], stderr=subprocess.PIPE, text=True, errors="replace")
    sys.stderr.write(done.stderr)
    if done.returncode != expected_status:
        last = done.stderr.strip().rpartition("\n")[2]
        raise Failed(f"exit status {done.returncode}: {last}")


def _require_same(resumed: Path, straight: Path) -> None:
    ours, theirs = _logged(resumed), _logged(straight)
    for step, key in sorted(ours.keys() | theirs.keys()):
        if (found := ours.get((step, key))) != (expected := theirs.get((step, key))):
            raise Failed(f"{key} is {found} at step {step}, but {expected} in a run that was not killed")
    if differing := sorted(_saved(resumed) ^ _saved(straight)):
        raise Failed(f"{differing[0][0]} in the last checkpoint differs from that of a run that was not killed")


def _logged(run: Path) -> dict[tuple[int, str], Any]:
    rows = read_metrics(run)
    return {(row["step"], key): value for row in rows for key, value in row.items() if not key.startswith("time/")}


def _saved(run: Path) -> set[tuple[str, str]]:
    """Return the name and the checksum of each file of state in a run's last checkpoint.

    Other libraries' folders, such as Orbax's, are left out, because they hold times and random names.
    """
    folder = open_checkpoint(run, "last").path
    files = [*folder.glob("*.json"), *folder.rglob("*.safetensors")]
    return {(str(path.relative_to(folder)), sha256(path)) for path in files if path.name not in METADATA}
