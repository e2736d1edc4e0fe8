"""The checks that compute the same thing in two ways: on two devices, in two precisions, compiled or replayed."""

import math
import os
from typing import Any
from unittest import mock

import numpy as np

from trainkeel.doctor.checks import Failed
from trainkeel.doctor.session import Session, Step
from trainkeel.logs.metrics import scalars

Values = list[dict[str, float]]  # The losses and gradient norms of each step.
COMPARED_STEPS = 3  # The later ones show whether the updates were right.
# Rounding can change a discrete choice, such as a code or a sampled state, so these are well above rounding itself.
FP32_TOLERANCE = 0.01
BF16_TOLERANCE = 0.15
SMALL = 0.1  # A value below this share of the largest of its kind is judged against that share, since it may be near 0.


def check_agreement(session: Session, name: str) -> str:
    """Compare the device with the CPU's plain forms, in float32 and with the same noise."""
    with session.framework.shared_noise(), mock.patch.dict(os.environ, TRAINKEEL_FAST_PATHS="0"):
        expected = _first_steps(session, name, "run.device=cpu")
    with session.framework.shared_noise():
        found = _first_steps(session, name)
    return compare(found, expected, FP32_TOLERANCE, "the CPU without fast paths")


def check_bf16(session: Session, name: str) -> str:
    """Compare bfloat16 with float32 on the device."""
    session.framework.require_bf16()
    with session.framework.shared_noise():
        expected = _first_steps(session, name)
    with session.framework.shared_noise():
        found = _first_steps(session, name, "run.precision=bf16")
    if found == expected:
        raise Failed("run.precision=bf16 has no effect: the losses equal those in fp32")
    return compare(found, expected, BF16_TOLERANCE, "fp32")


def check_compile(session: Session, name: str) -> str:
    """Compare compiled steps with eager ones on the device."""
    with session.framework.expecting_compilation():
        found = _first_steps(session, name, "run.compile=true")
    return compare(found, _first_steps(session, name), FP32_TOLERANCE, "eager steps")


def check_graphs(session: Session, name: str) -> str:
    """Compare a trainer's steps, or the arrays that a verb writes, with CUDA graphs and without."""
    if name in session.plan.trainers:
        with session.framework.expecting_graphs():
            found = _first_steps(session, name, f"{session.plan.trainers[name].cuda_graph}=true")
        return compare(found, _first_steps(session, name), FP32_TOLERANCE, "steps without graphs")
    with session.framework.expecting_graphs():
        replayed = _written_arrays(session, name, "true")
    plain = _written_arrays(session, name, "false")
    if not plain:
        raise Failed("the command has written no .npz to compare")
    for key, array in plain.items():
        if not np.array_equal(replayed.get(key, ()), array):
            raise Failed(f"{key} differs from the one without graphs")
    return "the same arrays as without graphs"


def compare(found: Values, expected: Values, tolerance: float, reference: str) -> str:
    """Say how near the values come to those of the `reference`, or raise `Failed` for the first that is too far off."""
    worst = 0.0
    for step, (ours, theirs) in enumerate(zip(found, expected, strict=True), 1):
        if not theirs:
            raise Failed(f"step {step} returns no value with loss in its name")
        if unpaired := sorted(ours.keys() ^ theirs.keys()):
            raise Failed(f"step {step} returns {unpaired[0]} in only one of the two runs")
        for key, value in theirs.items():
            largest = max(abs(other) for name, other in theirs.items() if ("loss" in name) == ("loss" in key))
            error = abs(ours[key] - value) / (max(abs(value), SMALL * largest) or 1)
            if not math.isfinite(error) or error > tolerance:
                raise Failed(f"{key} is {ours[key]:.5g} at step {step}, but {value:.5g} for {reference}")
            worst = max(worst, error)
    return f"within {worst:.1e} of {reference}" if worst else f"equal to {reference}"


def _first_steps(session: Session, name: str, *overrides: str) -> Values:
    def run(_: Any, step: Step) -> Values:
        rows = [scalars(step(number)) for number in range(1, COMPARED_STEPS + 1)]
        return [{key: x for key, x in row.items() if "loss" in key or "gradient_norm" in key} for row in rows]

    trainer = session.plan.trainers[name]
    return session.with_trainer(f"{trainer.command} {trainer.compared}", ["run.precision=fp32", *overrides], run)


def _written_arrays(session: Session, name: str, graphs: str) -> dict[str, Any]:
    verb, out = session.plan.verbs[name], session.new_folder()
    session.call([*session.arguments(verb.command, out), "run.precision=fp32", f"{verb.cuda_graph}={graphs}"])
    arrays: dict[str, Any] = {}
    for path in sorted(out.rglob("*.npz")):
        with np.load(path) as file:
            arrays |= {f"{key} in {path.name}": file[key] for key in file}
    return arrays
