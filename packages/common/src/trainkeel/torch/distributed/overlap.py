"""Averaging gradients over ranks while the backward pass is still running, with torch's DistributedDataParallel."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from trainkeel.torch.distributed.gradients import reporting_lost_ranks, used_on_any_rank


class Exchange:
    """Averages a model's gradients bucket by bucket, during the last backward pass of each update.

    DDP wraps only the parameters, and not the model. So the model keeps its names and its buffers, and any code may
    compute the loss. DDP is called just before the last pass, which leaves the earlier ones local, as `no_sync` does.

    All models use the default process group, because two NCCL communicators that work at once can deadlock.

    Args:
        name: The model's name in messages.
        parameters: The trained parameters. The buckets are filled and sent from the end of this list to its start.
        passes: The number of backward passes in an update.
    """

    def __init__(self, name: str, parameters: Sequence[nn.Parameter], passes: int) -> None:
        self._name, self._parameters, self._passes = name, parameters, passes
        self._passes_done = 0
        self._used: set[int] = set()  # The ids of the parameters that have had a gradient on this rank in this update.
        self._views: dict[Tensor, Any] = {}  # Each parameter's place in its bucket.

    @contextmanager
    def backward_pass(self) -> Iterator[list[Tensor]]:
        """Surround one backward pass, and yield the scalars that it must differentiate besides its loss."""
        if self._passes_done == self._passes:
            raise RuntimeError(f"the {self._name} has more backward passes in an update than the {self._passes} stated")
        if self._passes_done == 0:
            self._begin_update()
        self._passes_done += 1
        if self._passes_done < self._passes:
            yield []
            return
        self._ddp.module.touch_spare()
        with reporting_lost_ranks():
            yield [self._ddp()]
        self._drop_unused_gradients()

    def finish(self) -> None:
        """End the update. If it has had fewer passes than stated, the gradients are averaged now."""
        while self._passes_done < self._passes:
            with torch.enable_grad(), self.backward_pass() as roots:
                torch.autograd.backward(roots)
        self._passes_done = 0

    def _begin_update(self) -> None:
        """Make the gradients accumulate in the buckets themselves, so that there is no second copy of them."""
        self._used.clear()
        self._used.update(id(p) for p in self._parameters if p.grad is not None)
        if not self._views:
            self._wrap()
        if missing := [p for p in self._parameters if p.grad is None]:
            torch._foreach_zero_([self._views[p] for p in missing])
        for p in missing:
            p.grad = self._views[p]

    def _wrap(self) -> None:
        for p in self._parameters:
            if p.grad is None:  # DDP replaces each gradient that it finds by a view of a bucket.
                p.grad = p.new_zeros(()).expand_as(p)
        self._ddp = nn.parallel.DistributedDataParallel(
            _Parameters(self._parameters),
            init_sync=False,
            gradient_as_bucket_view=True,
            # Without this, DDP lays its buckets out anew after the first update of each start. That changes the order
            # of the sums on three or more ranks, and a resumed run would not be exact. The option's usual costs do not
            # arise: DDP searches a graph of one node, and it waits for a GPU only for a parameter without a gradient.
            find_unused_parameters=True,
        )
        for p in self._parameters:
            self._views[p] = p.grad
            get_gradient_edge(p).node.register_prehook(partial(_note_use, self._used, id(p)))

    def _drop_unused_gradients(self) -> None:
        """Leave no gradient on the parameters that no rank has used. With a zero, an optimizer would move them."""
        for p in self._parameters:
            if id(p) not in self._used:
                p.grad = None
        for used in used_on_any_rank(self._parameters):
            used.grad = self._views[used]


class _Parameters(nn.Module):
    """What DDP wraps. Its output depends on all parameters, so that no bucket waits for one that the loss omits."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)
        self._inputs = tuple(parameters)  # Iterating over a ParameterList is slow.
        # DDP prints a misleading warning unless it finds an unused parameter, so the output leaves this one out.
        self.spare = nn.ParameterList([parameters[-1].new_zeros(())])

    def touch_spare(self) -> None:
        """Give the spare parameter a gradient, so that DDP need not ask the other ranks whether they have one."""
        self.spare[0].backward()

    def forward(self) -> Any:
        return _NoGradient.apply(*self._inputs)


class _NoGradient(torch.autograd.Function):
    """A zero whose backward pass reaches all of its inputs, and adds nothing to their gradients."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        return inputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def _note_use(used: set[int], key: int, gradients: tuple[Tensor | None]) -> None:
    if gradients[0] is not None:
        used.add(key)
