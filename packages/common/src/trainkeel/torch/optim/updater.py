"""A model together with its optimizers and its moving average."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from trainkeel.checkpoints.serialization import Part
from trainkeel.torch.distributed.fsdp import is_sharded, local, unsharded
from trainkeel.torch.distributed.gradients import average_gradients, gradient_norms_of, is_alone, used_on_any_rank
from trainkeel.torch.distributed.overlap import Exchange
from trainkeel.torch.optim.ema import EMA

M = TypeVar("M", bound=nn.Module)


class Updater(Generic[M]):
    """Turns a model's gradients into weight updates, on any number of ranks.

    The caller fills `optimizers` and sets their learning rates. One update is `backward` for each accumulation chunk,
    then `gather_gradients`, then `apply`. After `overlap`, the ranks exchange their gradients during the last chunk.

    Args:
        name: The model's name in a checkpoint. The names of its optimizers and its average begin with it.
        model: The model to train. Under FSDP, pass what `shard` has returned.
        ema_half_life: The half-life of the moving average, in updates. With 0, no average is kept.

    Example:
        >>> updater = Updater("model", nn.Linear(2, 1))
        >>> updater.optimizers["sgd"] = torch.optim.SGD(updater.parameters, lr=0.1)
        >>> updater.backward(updater.model(torch.ones(2)).sum())
        >>> updater.apply(1, updater.gather_gradients(), clip=1.0)
        >>> list(updater.state)
        ['model', 'model_sgd']
    """

    def __init__(self, name: str, model: M, ema_half_life: float = 0) -> None:
        self.name, self.model = name, model
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self._sharded = any(map(is_sharded, model.parameters()))
        self._replicas = [p for p in self.parameters if not is_sharded(p)]
        self._exchange: Exchange | None = None
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        self.ema = EMA(model, ema_half_life) if ema_half_life else None

    @property
    def best(self) -> M:
        """The model to evaluate: the one with the EMA weights if they are kept, and else the trained one.

        If the weights are sharded, this gathers a whole copy, so every rank must read it.
        """
        return unsharded(self.ema.average if self.ema else self.model)

    @property
    def state(self) -> Mapping[str, Part]:
        """The model, its optimizers and its average, by their names in a checkpoint."""
        parts: dict[str, Part] = {self.name: self.model}
        parts |= {f"{self.name}_{kind}": optimizer for kind, optimizer in self.optimizers.items()}
        if self.ema:
            parts[f"{self.name}_ema"] = self.ema.average
        return parts

    def restart_average(self) -> None:
        """Set the moving average to the model's current weights, such as after loading them."""
        if self.ema:
            self.ema.average.load_state_dict(self.model.state_dict())

    def overlap(self, passes: int = 1, used_first: Iterable[nn.Parameter] = ()) -> None:
        """Average the gradients during each update's last backward pass, with torch's DistributedDataParallel.

        Call this once on every rank, before training. It does nothing in a single process, or for a sharded model.
        A compiled graph returns all of its gradients at once, so little overlaps with its backward pass.

        A rank that skips a layer sends a bucket sooner. So if a pass has other collectives, such as SyncBatchNorm's or
        another model's buckets, all ranks must run the same layers. Checkpointing needs `use_reentrant=False`.

        Args:
            passes: The number of calls of `backward` in an update. No gradient may be added after the last.
            used_first: Parameters that the forward pass uses earlier than their place in the model suggests. Gradients
                are sent in the reverse order of the parameters, so one that comes late would hold up all before it.
        """
        if self.parameters and not self._sharded and not is_alone():
            ordered = dict.fromkeys(p for p in (*used_first, *self.parameters) if p.requires_grad)
            self._exchange = Exchange(self.name, list(ordered), passes)

    def backward(self, loss: Tensor, *others: "Updater[Any]") -> None:
        """Accumulate gradients for this model alone. Other models that the loss depends on get none.

        Args:
            loss: A scalar.
            *others: To train several models in one pass, the updaters of all the others that the loss depends on.

        Raises:
            RunError: If another rank has died.
        """
        # Shards are not in the autograd graph, so they cannot be named as its inputs.
        inputs = None if self._sharded or others else self.parameters
        roots = [loss]
        with ExitStack() as stack:
            for updater in (self, *others):
                if updater._exchange:
                    roots += stack.enter_context(updater._exchange.backward_pass())
            torch.autograd.backward(roots, inputs=inputs)

    def gather_gradients(self) -> Tensor:
        """Average the gradients over all ranks, unless `backward` has done so. Every rank must call this.

        Returns:
            The L2 norm of all gradients together, as a scalar on the model's device.

        Raises:
            RunError: If another rank has died.
        """
        if self._exchange:
            self._exchange.finish()
        else:
            average_gradients(used_on_any_rank(self._replicas))  # FSDP has already averaged the sharded ones.
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        if any(map(is_sharded, gradients)):
            return gradient_norms_of(gradients).square().sum().sqrt()
        return nn.utils.get_total_norm(gradients, foreach=not self.parameters[0].is_mps)

    def apply(self, count: int, norm: Tensor, clip: float = 0) -> None:
        """Clip the gradients, step the optimizers, clear the gradients and update the moving average.

        Args:
            count: The number of this update, from 1.
            norm: What `gather_gradients` has returned.
            clip: The largest allowed norm of the gradients. With 0, they are not clipped.
        """
        gradients = [local(p.grad) for p in self.parameters if p.grad is not None] if clip else []
        if gradients:
            torch._foreach_mul_(gradients, (clip / (norm + 1e-6)).clamp(max=1))
        for optimizer in self.optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        if self.ema:
            self.ema.update(count)
