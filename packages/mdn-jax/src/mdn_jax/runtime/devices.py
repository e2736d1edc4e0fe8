"""The devices that `run.device` names."""

import re
from typing import Any

import jax

from trainkeel.errors import UserError


def find_devices(name: str) -> list[Any]:
    """All local ones of a platform, such as `cpu` or `cuda`, or one, such as `cuda:1`."""
    if name == "auto":
        return list(jax.local_devices())
    found = re.fullmatch(r"([a-z]+)(?::(\d+))?", name)
    try:
        devices = list(jax.local_devices(backend=found[1])) if found else []
    except RuntimeError:
        devices = []
    if found and found[2]:
        devices = devices[int(found[2]) :][:1]
    if not devices:
        raise UserError(
            f"run.device={name}: JAX has no such device; it sees {', '.join(map(str, jax.local_devices()))}"
        )
    return devices
