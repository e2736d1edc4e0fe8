"""The `doctor` command."""

import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from trainkeel.doctor.checks import KINDS, START
from trainkeel.doctor.examination import TOTAL_SECONDS, Examination, Request
from trainkeel.doctor.findings import collect_findings
from trainkeel.doctor.plan import find_plans
from trainkeel.errors import UserError, suggestion
from trainkeel.sweeps.devices import THREAD_LIMITS
from trainkeel.training.workers import usable_cores


def run_doctor(packages: Sequence[str] = (), *, checks: Sequence[str] = (), device: str = "auto") -> dict[str, Any]:
    """Try the installed packages on a device, each in a process of its own. A failure does not stop the other checks.

    Args:
        packages: The commands of the packages to try. The default is all that are on the import path.
        checks: Any of train, verbs, agreement, bf16, graphs, resume, speed and compile. The default is all of them,
            but for compile on a CPU, and on an accelerator it ends within 8 minutes.
        device: The device, as for `run.device`.

    Returns:
        `ok`, which says that a package has started and no row is failed or unfinished, the `system`'s versions and
        devices, the `seconds` taken, and the `rows`. A row has a `package`, a `check`, a `subject`, a `status`
        (passed, failed, skipped, or unfinished if the time has run out), its `seconds` and a `detail`. A failed row
        also has the end of its `log`.

    Raises:
        UserError: If a package or a check is unknown, or the device's name is malformed.
    """
    plans = _choose_plans([packages] if isinstance(packages, str) else packages)
    kinds = [checks] if isinstance(checks, str) else checks
    if unknown := [kind for kind in kinds if kind not in KINDS]:
        raise UserError(f"unknown check {unknown[0]}; {suggestion(unknown[0], KINDS)}")
    if not re.fullmatch(r"[a-z]+(:\d+)?", device):
        raise UserError(f"--device {device} is not a device; use auto, cpu, cuda, cuda:1 or mps")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("the doctor starts its own processes; run it without torchrun or accelerate")
    at_once = min(len(plans), usable_cores())
    request = Request(kinds, device, _environment(device, threads=usable_cores() // at_once))
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="trainkeel-", ignore_cleanup_errors=True))
        examinations = [
            stack.enter_context(closing(Examination(name, path, Path(scratch, name), request)))
            for name, path in plans.items()
        ]
        _examine(examinations, request, at_once)
    return collect_findings(examinations, request.environment, scratch, time.monotonic() - request.began)


def _choose_plans(packages: Sequence[str]) -> dict[str, Path]:
    plans, names = find_plans(), [name.replace("_", "-") for name in packages]
    if not plans:
        raise UserError("no package to check was found; install one, or put its src folder on PYTHONPATH")
    if unknown := [name for name in names if name not in plans]:
        raise UserError(f"unknown package {unknown[0]}; {suggestion(unknown[0], plans)}")
    return {name: plans[name] for name in names or plans}


def _environment(device: str, threads: int) -> dict[str, str]:
    """Return the workers' environment. The user's own limits on threads and memory stand."""
    limits = (*THREAD_LIMITS, "TORCHINDUCTOR_COMPILE_THREADS")
    defaults = dict.fromkeys(limits, os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or str(threads))
    defaults["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would reserve most of a GPU that the others need too.
    # A worker changes its folder, so a relative entry of the import path would no longer hold.
    fixed = {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path), "HF_HUB_OFFLINE": "1"}
    if device == "cpu":
        fixed["JAX_PLATFORMS"] = "cpu"
    return defaults | dict(os.environ) | fixed


def _examine(examinations: Sequence[Examination], request: Request, at_once: int) -> None:
    """Run the checks in rounds, so that the slowest come last and a step is timed while nothing else runs."""

    def run_round(kinds: Collection[str], workers: int, deadline: float) -> None:
        with ThreadPoolExecutor(workers) as pool:
            try:
                list(pool.map(lambda examination: examination.run(kinds, deadline), examinations))
            except BaseException:
                request.cancelled.set()
                raise

    deadline = math.inf if request.kinds else request.began + TOTAL_SECONDS
    run_round([START.kind], at_once, deadline)
    if all(examination.device in (None, "cpu") for examination in examinations):
        deadline = math.inf
    run_round(KINDS[: KINDS.index("speed")], at_once, deadline)
    run_round(["speed"], 1, deadline)
    run_round(["compile"], at_once, deadline)
