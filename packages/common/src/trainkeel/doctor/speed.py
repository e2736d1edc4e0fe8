"""The check that times a mid-size training step against the device's matmul rate. It reports, and sets no target."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from trainkeel.doctor.session import Session, Step

WARM_UP_STEPS = 2
# The steps of a window are queued without a wait between them, as they are in training.
WINDOWS = {"cpu": [[3], [4], [5]], "accelerator": [[3, 4, 5], [6, 7, 8], [9, 10, 11]]}
MATMUL_REPEATS = 5


def check_speed(session: Session, name: str) -> str:
    """Return a step's time, and its FLOP rate as a share of what large square matmuls reach in the same precision."""
    framework, plan = session.framework, session.plan.trainers[name]
    command = plan.mid if framework.is_accelerator else f"{plan.mid} {plan.mid_on_cpu}"
    windows = WINDOWS["accelerator" if framework.is_accelerator else "cpu"]

    def seconds_of(work: Callable[[], object]) -> float:
        framework.wait()
        began = time.perf_counter()
        work()
        framework.wait()
        return time.perf_counter() - began

    def measure(trainer: Any, step: Step) -> str:
        def run(numbers: list[int]) -> None:
            for number in numbers:
                step(number)

        run(list(range(1, WARM_UP_STEPS + 1)))
        seconds = statistics.median(seconds_of(partial(run, window)) / len(window) for window in windows)
        flops = framework.count_flops(partial(step, windows[-1][-1] + 1), trainer, plan.jitted)
        precision = "bf16" if trainer.config.run.precision == "bf16" else "fp32"
        side, matmuls = framework.matmuls(precision)
        rate = 2 * side**3 / min(seconds_of(matmul) for matmul in matmuls for _ in range(MATMUL_REPEATS))
        share = f"{flops / seconds / rate:.1%} of {rate / 1e9:,.0f} GFLOP/s"
        return f"{1000 * seconds:,.1f} ms for {flops / 1e9:,.1f} GFLOP in {precision}: {share}"

    return session.with_trainer(command, [], measure)
