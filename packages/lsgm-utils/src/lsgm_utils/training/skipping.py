"""Skipping steps whose loss or gradient is not finite. The device decides, so the host never waits for it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainkeel.torch import Runtime


class Guard:
    """Decides which steps to skip, and hides their values from the training loop for a while.

    The loop stops a run when it sees a value that is not finite. The guard shows it the last finite value instead,
    until more than `limit` consecutive steps have been skipped.

    Args:
        limit: The largest number of consecutive steps to skip.
        buffers: Flat tensors that a forward pass changes, such as BatchNorm's statistics. A skipped step's changes to
            them are undone.
        runtime: The device and the ranks.
    """

    def __init__(self, limit: int, buffers: list[Tensor], runtime: Runtime) -> None:
        self.limit, self.buffers, self.runtime = limit, buffers, runtime
        self.in_a_row, self.total = torch.zeros(2, dtype=torch.int64, device=runtime.device)
        self.last: dict[str, Tensor] = {}  # The last finite value for each name.

    def begin(self) -> None:
        """Copy the buffers, before a step's forward passes."""
        if self.buffers:
            self._before = torch.cat(self.buffers)

    def check(self, values: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return whether to skip the step, which is the same on every rank, and the values to log."""
        own = torch.stack([value.detach().float() for value in values.values()])
        now = self.runtime.sum(own) / self.runtime.size
        bad = ~now.isfinite()
        skip = bad.any()
        self.in_a_row = (self.in_a_row + 1) * skip
        self.total = self.total + skip
        if self.buffers:
            kept = torch.where(skip, self._before, torch.cat(self.buffers))
            for buffer, part in zip(self.buffers, kept.split([len(x) for x in self.buffers]), strict=True):
                buffer.copy_(part)
        zero = now.new_zeros(())
        finite = torch.where(bad, torch.stack([self.last.get(name, zero) for name in values]), now)
        self.last = dict(zip(values, finite, strict=True))
        shown = torch.where(self.in_a_row > self.limit, now, finite)
        return skip, {**dict(zip(values, shown, strict=True)), "skipped_updates": skip.float()}

    def state_dict(self) -> dict[str, Any]:
        return {"in_a_row": self.in_a_row, "total": self.total, "last": self.last}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        device = self.runtime.device
        self.in_a_row, self.total = state["in_a_row"].to(device), state["total"].to(device)
        self.last = {name: value.to(device) for name, value in state["last"].items()}
