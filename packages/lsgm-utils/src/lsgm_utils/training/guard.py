"""Skipping steps that are not finite, decided on the device so that no step waits for it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainkeel.torch import Runtime


class Guard:
    """Hides the values of up to `limit` such steps in a row from the loop, which stops the run when it sees one.

    Args:
        buffers: What a forward pass changes, such as BatchNorm's statistics; a skipped step's changes are undone.
    """

    def __init__(self, limit: int, buffers: list[Tensor], runtime: Runtime) -> None:
        self.limit, self.buffers, self.runtime = limit, buffers, runtime
        self.in_a_row, self.total = torch.zeros(2, dtype=torch.int64, device=runtime.device)
        self.last: dict[str, Tensor] = {}  # Each value when it was last finite.

    def begin(self) -> None:
        if self.buffers:
            self._before = torch.cat(self.buffers)

    def judge(self, values: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Whether to skip the step, the same on every rank, and the values to log."""
        now = self.runtime.sum(torch.stack([value.detach().float() for value in values.values()])) / self.runtime.size
        bad, zero = ~now.isfinite(), now.new_zeros(())
        skip = bad.any()
        self.in_a_row, self.total = (self.in_a_row + 1) * skip, self.total + skip
        if self.buffers:
            kept = torch.where(skip, self._before, torch.cat(self.buffers))
            torch._foreach_copy_(self.buffers, kept.split([len(x) for x in self.buffers]))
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
