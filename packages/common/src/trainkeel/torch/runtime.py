"""Device, precision and process-group setup."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from trainkeel.config.run_keys import RunConfig
from trainkeel.errors import RunError, UserError
from trainkeel.ranks import Ranks
from trainkeel.scopes import gpu_generators_restored, until_call_ends
from trainkeel.torch.backend_flags import deterministic_kernels, tf32
from trainkeel.torch.distributed.launch import control_group, join

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Runtime(Ranks):
    """Picks the device and the precision, and joins the other ranks under `torchrun` or `accelerate launch`.

    TF32, deterministic kernels and the current GPU are set only inside `activated`, or a `Run` with these ranks.

    Args:
        config: The `run.` keys. By default, the device and the precision are chosen automatically.

    Attributes:
        device: This rank's device.
        config: The given config, with each `auto` resolved.

    Raises:
        UserError: If `run.device` names a device that this machine lacks.

    Example:
        >>> runtime = Runtime(RunConfig(device="cpu"))
        >>> runtime.config.precision, runtime.size
        ('fp32', 1)
    """

    def __init__(self, config: RunConfig | None = None) -> None:
        config = config or RunConfig()
        self.device = _device(config.device)
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            self.device = join(cpu=self.device.type != "cuda")
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            self.sharded = config.strategy == "fsdp"
        precision = config.precision
        if precision == "auto":  # bfloat16 is ten times slower on a CPU that has no instructions for it.
            with self._current_device():
                fast = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            precision = "bf16" if fast else "fp32"
        name = self.device.type if self.size > 1 else str(self.device)
        self.config = dataclasses.replace(config, device=name, precision=precision)

    @contextmanager
    def activated(self) -> Iterator[None]:
        """Apply `run.deterministic` and, on a GPU, `run.device` and the TF32 of `run.precision` inside a block.

        Yields:
            Nothing. After the block, torch's settings are the caller's again.
        """
        with ExitStack() as stack:
            if self.config.deterministic:
                stack.enter_context(deterministic_kernels())
            stack.enter_context(self._current_device())  # Otherwise, pinning memory would open a context on GPU 0 too.
            if self.device.type == "cuda":  # In a bfloat16 run, TF32 is precise enough for the float32 matmuls.
                stack.enter_context(tf32(self.config.precision != "fp32"))
            yield

    def _current_device(self) -> AbstractContextManager[Any]:
        named = self.device.type == "cuda" and self.device.index is not None
        return torch.cuda.device(self.device) if named else nullcontext()

    def autocast(self, cache: bool = True) -> torch.autocast:
        """Run a block of code in the precision of `run.precision`.

        Args:
            cache: Whether a weight that has been cast is reused within the block.

        Returns:
            A context manager. It has no effect in float32.
        """
        return torch.autocast(self.device.type, torch.bfloat16, self.config.precision == "bf16", cache)

    def compiled(self, function: F) -> F:
        """Compile a function if `run.compile` is on.

        Args:
            function: A function or a bound method.

        Returns:
            The result of `torch.compile`, or the function itself.
        """
        return cast(F, torch.compile(function)) if self.config.compile else function

    def gather(self, value: T) -> list[T]:
        """Collect one value from every rank. Every rank must call this.

        Args:
            value: This rank's value, which must be picklable.

        Returns:
            The values in the order of the ranks.

        Raises:
            RunError: If another rank has died.
        """
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(values, value, group=control_group())
        except RuntimeError as error:
            raise RunError(f"rank {self.rank} has lost another rank; the same command continues the run") from error
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over all ranks, in place. Every rank must call this.

        Args:
            tensor: This rank's term, on its device.

        Returns:
            The same tensor.
        """
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite a tensor with rank 0's values. Every rank must call this.

        Args:
            tensor: A tensor on this rank's device, with the same shape on all ranks.

        Returns:
            The same tensor.
        """
        if self.size > 1:
            dist.broadcast(tensor, 0)
        return tensor


def command_runtime(config: RunConfig) -> Runtime:
    """Return a runtime that stays activated until the command ends, which `restores_settings` must wrap."""
    runtime = Runtime(config)
    until_call_ends(runtime.activated())
    if runtime.device.type != "cpu":  # `restores_settings` has not read them if this command is the GPU's first user.
        until_call_ends(gpu_generators_restored())
    return runtime


def to_device(values: Any, device: torch.device) -> Tensor:
    """Copy an array or a tensor to `device`, without waiting for a GPU.

    A copy from pinned memory is queued behind the GPU's work, so the host can prepare the next batch meanwhile.
    """
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _device(name: str) -> torch.device:
    """Return the device that `run.device` names."""
    available = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if name == "auto":
        forced = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
        return torch.device("cpu" if forced or available is None else available.type)
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UserError(f"run.device={name} is not a device; use auto, cpu, cuda, cuda:1 or mps") from None
    found = available and device.type == available.type and (device.index or 0) < torch.accelerator.device_count()
    if device.type != "cpu" and not found:
        raise UserError(f"run.device={name}: torch finds no such device here")
    return device
