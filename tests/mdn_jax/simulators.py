"""A user's own code, as the tests name it."""

import os

import numpy as np

import mdn_jax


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
