"""A framework on one device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from trainkeel.doctor.checks import Skipped
from trainkeel.errors import UserError

Work = Callable[[], object]
SIDE = {"cpu": 1024, "cuda": 8192}  # The side of square matrices that reach a device's full rate.
OTHER_SIDE = 2048


class Framework:
    """NumPy on the CPU, and the base class of the frameworks that can do more.

    Args:
        device: The value of `run.device` that the user has asked for.

    Attributes:
        device: That value, with `auto` resolved.
        description: The framework's version and the device's name, for the table's header.
    """

    def __init__(self, device: str) -> None:
        if device not in ("auto", "cpu"):
            raise UserError(f"run.device={device}: the package computes with NumPy, on the CPU")
        self.device, self.description = "cpu", "NumPy on cpu"

    @property
    def kind(self) -> str:
        """The device without its number, such as cuda."""
        return self.device.partition(":")[0]

    @property
    def is_accelerator(self) -> bool:
        return self.kind != "cpu"

    def shared_noise(self) -> AbstractContextManager[object]:
        """Return a context in which random draws are the same on every device and in every precision."""
        return nullcontext()

    def require_bf16(self) -> None:
        """Raise `Skipped` unless `run.precision=bf16` applies."""
        raise Skipped("run.precision=bf16 is for torch")

    def expecting_compilation(self) -> AbstractContextManager[object]:
        """Return a context that raises `Failed` if nothing is compiled in it, or raise `Skipped`."""
        raise Skipped("run.compile is for torch")

    def expecting_graphs(self) -> AbstractContextManager[object]:
        """Return a context that raises `Failed` if no CUDA graph is recorded in it, or raise `Skipped`."""
        raise Skipped("the core records CUDA graphs only for torch")

    def count_flops(self, step: Work, trainer: Any, jitted: str) -> float:
        """Run a step and return the FLOPs of its matmuls. `jitted` is the plan's entry of that name."""
        raise Skipped("NumPy cannot count FLOPs")

    def matmuls(self, precision: str) -> tuple[int, list[Work]]:
        """Return the side of two large square matrices, and a function that multiplies them for each library."""
        raise Skipped("NumPy cannot count FLOPs")

    def wait(self) -> None:
        """Wait until the device has done all queued work."""

    def release_memory(self) -> None:
        """Hand cached memory back, since other packages share the device."""
