"""JAX on one device."""

import importlib
from contextlib import AbstractContextManager
from typing import Any

from trainkeel.doctor.checks import Skipped
from trainkeel.doctor.frameworks.base import OTHER_SIDE, SIDE, Framework, Work
from trainkeel.doctor.frameworks.jax_flops import count_flops
from trainkeel.errors import UserError

jax: Any = importlib.import_module("jax")


class JaxFramework(Framework):
    """JAX on a single device, so that a step can be compared with that device's matmul rate."""

    def __init__(self, device: str) -> None:
        platform, _, number = device.partition(":")
        try:
            self._device = jax.local_devices(backend=None if device == "auto" else platform)[int(number or 0)]
        except (RuntimeError, IndexError):
            raise UserError(f"run.device={device}: JAX has no such device; it sees {jax.local_devices()}") from None
        platform = self._device.platform if device == "auto" else platform
        self.device = "cpu" if platform == "cpu" else f"{platform}:{number or 0}"
        self.description = f"jax {jax.__version__} on {self.device}"
        if self.is_accelerator:
            runtime = " ".join(self._device.client.platform_version.split())
            self.description += f" ({self._device.device_kind}, {runtime})"

    def expecting_compilation(self) -> AbstractContextManager[object]:
        raise Skipped("XLA compiles every step, so the other rows cover it")

    def count_flops(self, step: Work, trainer: Any, jitted: str) -> float:
        return count_flops(step, trainer, jitted)

    def matmuls(self, precision: str) -> tuple[int, list[Work]]:
        side = SIDE.get("cuda" if self.kind == "gpu" else self.kind, OTHER_SIDE)
        a, b = jax.device_put(jax.random.normal(jax.random.key(0), (2, side, side)), self._device)
        multiply = jax.jit(lambda a, b: jax.numpy.matmul(a, b, precision="highest"))  # A GPU's default is TF32.
        return side, [lambda: multiply(a, b).block_until_ready()]

    def wait(self) -> None:
        jax.block_until_ready(jax.live_arrays(self._device.platform))
