"""A network with its optimizers and its average."""

from collections.abc import Mapping
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from trainkeel.checkpoints.serialization import Part
from trainkeel.torch.distributed.fsdp import is_sharded, local, unsharded
from trainkeel.torch.distributed.gradients import average_gradients, gradient_norms_of, used_on_any_rank
from trainkeel.torch.optim.ema import EMA

M = TypeVar("M", bound=nn.Module)


class Updater(Generic[M]):
    """Turns a model's gradients into an update. A package fills `optimizers` and sets their rates.

    Args:
        name: Of its parts in a checkpoint.
        model: Under FSDP, what `shard` has returned.
        ema_half_life: In updates; 0 keeps no average.
    """

    def __init__(self, name: str, model: M, ema_half_life: float = 0) -> None:
        self.name, self.model = name, model
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self._sharded = any(map(is_sharded, model.parameters()))
        self._replicas = [p for p in self.parameters if not is_sharded(p)]
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        self.ema = EMA(model, ema_half_life) if ema_half_life else None

    @property
    def best(self) -> M:
        """The weights to evaluate. If they are sharded this gathers a whole copy, so every rank must ask."""
        return unsharded(self.ema.average if self.ema else self.model)

    @property
    def state(self) -> Mapping[str, Part]:
        optimizers = {f"{self.name}_{kind}": optimizer for kind, optimizer in self.optimizers.items()}
        return {self.name: self.model, **optimizers, **({f"{self.name}_ema": self.ema.average} if self.ema else {})}

    def restart_average(self) -> None:
        if self.ema:
            self.ema.average.load_state_dict(self.model.state_dict())

    def backward(self, loss: Tensor) -> None:
        """Gradients for this model alone: the others that the loss passes through stay frozen."""
        loss.backward(inputs=None if self._sharded else self.parameters)  # Shards are no part of the graph.

    def gather_gradients(self) -> Tensor:
        """Average the gradients over ranks, and return their norm."""
        average_gradients(used_on_any_rank(self._replicas))  # The backward pass has averaged the shards.
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        if any(map(is_sharded, gradients)):
            return gradient_norms_of(gradients).square().sum().sqrt()
        return nn.utils.get_total_norm(gradients, foreach=not self.parameters[0].is_mps)

    def apply(self, count: int, norm: Tensor, clip: float = 0) -> None:
        """Do update number `count`, from 1, with the gradients' `norm` cut to `clip` unless that is 0."""
        if clip and (gradients := [local(p.grad) for p in self.parameters if p.grad is not None]):
            torch._foreach_mul_(gradients, (clip / (norm + 1e-6)).clamp(max=1))
        for optimizer in self.optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        if self.ema:
            self.ema.update(count)
