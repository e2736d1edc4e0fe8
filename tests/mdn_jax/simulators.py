"""A user's own code, as the tests name it."""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np

import mdn_jax

PREALLOCATE = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE")


def fragile():
    def simulator(rng, theta):
        if theta[0] > 0.97:
            os._exit(1)
        if theta[0] < 0.1:
            raise FloatingPointError("diverged")
        return [theta[0] + rng.normal(), np.random.normal()]

    return mdn_jax.Task(lambda rng: rng.random(1), simulator, ["p"], ["unit"], ["y", "noise"])


def broken():
    return mdn_jax.Task(lambda rng: rng.random(), lambda rng, theta: theta[5])


def ragged():
    return mdn_jax.Task(lambda rng: rng.normal(), lambda rng, t: rng.normal(t, 1, rng.integers(1, 6)), summary="set")


def hanging(folder, batched=False):
    """Above 0.8 it starts a program, notes that and its own process, and hangs without releasing Python's lock."""

    def simulator(rng, theta):
        if theta.max() > 0.8:
            program = subprocess.Popen(["sleep", "600"])
            Path(folder, f"hung_{os.getpid()}_{program.pid}").touch()
            ctypes.PyDLL(None).sleep(600)
        return 2 * theta

    return mdn_jax.Task(lambda rng, n=1: rng.random((n, 1)), simulator, batched=batched)


def triangle():
    """The prior is the triangle 0 < a < b < 1, which the supports do not say. x is θ with a little noise."""
    return mdn_jax.Task(
        lambda rng, n: np.sort(rng.random((n, 2)), 1),
        lambda rng, theta: rng.normal(theta, 0.03),
        ["a", "b"],
        ["unit", "unit"],
        batched=True,
    )


def gpu_memory_policy():
    """Each x says whether JAX was told, by the time this module was imported, to take GPU memory only as needed."""
    return mdn_jax.Task(lambda rng: rng.random(1), lambda rng, theta: [float(PREALLOCATE == "false")])
