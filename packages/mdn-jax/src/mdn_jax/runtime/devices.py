"""The devices that `run.device` names."""

import re
from contextlib import suppress
from typing import Any

import jax

from trainkeel.errors import UserError


def find_devices(name: str) -> list[Any]:
    """Return all local devices of a platform, such as `cpu` or `cuda`, or a single one, such as `cuda:1`."""
    if name == "auto":
        return list(jax.local_devices())
    devices = []
    if found := re.fullmatch(r"([a-z]+)(?::(\d+))?", name):
        with suppress(RuntimeError):  # JAX has no such platform.
            devices = list(jax.local_devices(backend=found[1]))
        if found[2]:
            devices = devices[int(found[2]) :][:1]
    if not devices:
        seen = ", ".join(map(str, jax.local_devices()))
        raise UserError(f"run.device={name}: JAX has no such device; it sees {seen}")
    return devices
