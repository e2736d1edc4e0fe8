"""The process that runs one package's checks, one after another, as the doctor asks for them over a pipe."""

import faulthandler
import importlib
import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from trainkeel.doctor.checks import Failed, Outcome, Skipped
from trainkeel.doctor.comparisons import check_agreement, check_bf16, check_compile, check_graphs
from trainkeel.doctor.frameworks.base import Framework
from trainkeel.doctor.plan import Plan
from trainkeel.doctor.resume import check_resume
from trainkeel.doctor.session import Session
from trainkeel.doctor.speed import check_speed
from trainkeel.doctor.verbs import check_train, check_verb
from trainkeel.errors import UserError

CHECKS: dict[str, Callable[[Session, str], str]] = {
    "train": check_train,
    "verbs": check_verb,
    "agreement": check_agreement,
    "bf16": check_bf16,
    "graphs": check_graphs,
    "resume": check_resume,
    "speed": check_speed,
    "compile": check_compile,
}


def serve(pipe: Connection) -> None:
    """Open the device, and then answer each check with its outcome. The first answer also names the device."""
    plan, device, folder = pipe.recv()
    os.chdir(folder)
    try:
        session = Session(plan, _open_framework(plan, device), folder)
        importlib.import_module(f"{plan.module}.__main__")
    except Exception as error:
        pipe.send((_failure(error, plan), None))
        return
    pipe.send((Outcome("passed", session.framework.description), session.framework.device))
    while True:
        check = pipe.recv()
        try:
            outcome = Outcome("passed", CHECKS[check.kind](session, check.subject))
            session.framework.wait()  # A kernel's error must appear in the row that has launched it.
            session.framework.release_memory()
        except Skipped as reason:
            outcome = Outcome("skipped", str(reason))
        except Exception as error:
            outcome = _failure(error, plan)
        pipe.send((outcome, session.framework.device))


def _open_framework(plan: Plan, device: str) -> Framework:
    if plan.libraries.framework == "torch":
        from trainkeel.doctor.frameworks.torch_framework import TorchFramework

        return TorchFramework(device)
    if plan.libraries.framework == "jax":
        from trainkeel.doctor.frameworks.jax_framework import JaxFramework

        return JaxFramework(device)
    return Framework(device)


def _failure(error: Exception, plan: Plan) -> Outcome:
    """Describe an error in one line. An unexpected one also gets its innermost place in the package."""
    if isinstance(error, Failed | UserError):
        return Outcome("failed", str(error))
    traceback.print_exception(error)
    first_line, _, rest = str(error).strip().partition("\n")
    if first_line.endswith(":"):  # torch.compile gives the cause, such as a missing compiler, on the next line.
        first_line += " " + rest.strip().partition("\n")[0]
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if plan.module in Path(frame.filename).parts]
    place = f" in {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return Outcome("failed", f"{type(error).__name__}{place}: {first_line}")


if __name__ == "__main__":
    faulthandler.enable()
    serve(Connection(int(sys.argv[1])))
