"""`python -m trainkeel.doctor.victim STEP MODULE ARGUMENT...` trains until SIGKILL ends it at the start of STEP.

The process sends the signal itself, because a tiny run may be over before another process has noticed its step.
"""

import importlib
import os
import signal
import sys
from unittest import mock

from trainkeel.training.run import Run


def main(last_step: str, module: str, *arguments: str) -> int:
    """Run the module's command line. Return its exit status if it ends before `last_step`."""
    seed = Run.seed

    def seed_or_die(run: Run, step: int) -> None:
        if step == int(last_step):
            os.kill(os.getpid(), signal.SIGKILL)
        seed(run, step)

    with mock.patch.object(Run, "seed", seed_or_die):
        return int(importlib.import_module(f"{module}.__main__").main(list(arguments)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
