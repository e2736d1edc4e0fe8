"""The environment variable that turns the hand-tuned fast paths off, in torch and in JAX alike."""

import os


def fast_paths_enabled() -> bool:
    """Return False if the environment variable `TRAINKEEL_FAST_PATHS` is 0."""
    return os.environ.get("TRAINKEEL_FAST_PATHS") != "0"
