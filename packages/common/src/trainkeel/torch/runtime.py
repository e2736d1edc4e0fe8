"""Where and with whom a process computes."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from trainkeel.config.run_keys import RunConfig
from trainkeel.errors import RunError, UserError
from trainkeel.ranks import Ranks
from trainkeel.torch.distributed.launch import control_group, join

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Runtime(Ranks):
    """The device, the precision and, under `torchrun` or `accelerate launch`, the other ranks.

    Attributes:
        config: The given one, with each `auto` resolved.
    """

    def __init__(self, config: RunConfig | None = None) -> None:
        config = config or RunConfig()
        self.device = _device(config.device)
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            self.device = join(cpu=self.device.type != "cuda")
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            self.sharded = config.strategy == "fsdp"
        elif self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)  # Else pinning memory would open a context on GPU 0 too.
        if self.device.type == "cpu":
            # Having freed a block this large, glibc keeps smaller ones for reuse. Else it hands a step's tensors back
            # to the system, and the next step waits while their pages are mapped and zeroed again.
            torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")
        precision = config.precision
        if precision == "auto":  # On a CPU without the instructions for it, bfloat16 is ten times slower.
            fast = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            precision = "bf16" if fast else "fp32"
        if self.device.type == "cuda":  # With bfloat16 around them, the float32 products that remain can be TF32.
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision != "fp32"
        name = self.device.type if self.size > 1 else str(self.device)
        self.config = dataclasses.replace(config, device=name, precision=precision)

    def autocast(self, cache: bool = True) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.config.precision == "bf16", cache)

    def compiled(self, function: F) -> F:
        """The function, through `torch.compile` if `run.compile` is on."""
        return cast(F, torch.compile(function)) if self.config.compile else function

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(values, value, group=control_group())
        except RuntimeError as error:
            raise RunError(f"rank {self.rank} has lost another rank; the same command continues the run") from error
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Rank 0's values, in place."""
        if self.size > 1:
            dist.broadcast(tensor, 0)
        return tensor


def _device(name: str) -> torch.device:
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
