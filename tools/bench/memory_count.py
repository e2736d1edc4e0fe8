"""Counting a trainer's bytes on tensors that have a shape and no data."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# CUDA's autocast runs these in float32, and the CPU's does not.
FLOAT32_ON_CUDA = {"group_norm", "layer_norm", "rms_norm", "softmax", "log_softmax", "logsumexp", "interpolate"}
FLOAT32_ON_CUDA |= {"softplus", "sum", "cumsum", "prod", "cumprod"}
FLOAT32_ON_CUDA |= {"exp", "expm1", "log", "log1p", "pow", "__pow__", "square", "reciprocal", "rsqrt"}


@dataclass
class Case:
    """The parts of a trainer that take memory."""

    modules: Sequence[nn.Module]  # All that is on the device: trained, frozen and averaged.
    updaters: Sequence[Any]  # Each has `parameters`, `optimizers` and `ema`.
    passes: Callable[[int], object]  # The forward and backward passes of a step, on so many examples.
    batch_size: int
    accumulation: int = 1
    sharded: Sequence[Tensor] = ()  # The weights that FSDP splits, and with them their gradients and moments.
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def weights(self) -> list[Tensor]:
        return list({id(x): x for m in self.modules for x in (*m.parameters(), *m.buffers())}.values())

    def state_bytes(self, shards: int = 1) -> float:
        """Return the bytes of weights, EMA weights, gradients and optimizer state on each of `shards` ranks."""
        copies = {id(x): 1.0 for x in self.weights}
        for optimizer in (optimizer for updater in self.updaters for optimizer in updater.optimizers.values()):
            parameters, moments = optimizer_state(optimizer)
            copies |= {id(p): 2 + moments for p in parameters}
        split = set(map(id, self.sharded))
        return sum(x.nbytes * copies[id(x)] / (shards if id(x) in split else 1) for x in self.weights)


def optimizer_state(optimizer: Any) -> tuple[list[Tensor], float]:
    """Return the optimizer's parameters and its state values per weight, found by a step on one small matrix."""
    if not isinstance(optimizer, torch.optim.Optimizer):  # LaProp, which allocates at once.
        held = sum(x.numel() for x in optimizer.state_dict().values() if isinstance(x, Tensor))
        return optimizer.weights, held / sum(p.numel() for p in optimizer.weights)
    with unset_fake_temporarily():
        matrix = nn.Parameter(torch.ones(8, 8))
        matrix.grad = torch.ones(8, 8)
        probe: Any = object.__new__(type(optimizer))
        group = optimizer.param_groups[0] | {"params": [matrix]}
        vars(probe).update(vars(optimizer), state=defaultdict(dict), param_groups=[group])
        probe.step()
    held = sum(x.numel() for x in probe.state[matrix].values() if isinstance(x, Tensor) and x.ndim)
    return [p for group in optimizer.param_groups for p in group["params"]], held / matrix.numel()


class Saved(NamedTuple):
    """The bytes that are saved for a backward pass."""

    activations: int = 0
    weight_copies: int = 0  # Made from weights alone, such as autocast's, so they do not grow with the batch.


class _Held:
    """Stands for a saved tensor in the autograd graph, and is freed with its part of the graph."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage = tensor.untyped_storage()


class _Counter(TorchDispatchMode):
    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.weights = {x.untyped_storage() for x in weights}
        self.from_weights = weakref.WeakSet(self.weights)
        self.held: weakref.WeakSet[_Held] = weakref.WeakSet()
        self.block_inputs: list[_Held] = []
        self.largest_block: list[_Held] = []
        self.peak = Saved()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if outputs := _tensors(result):
            inputs = [] if func.__name__.startswith("new_") else _tensors(args)
            derived = inputs and all(x.untyped_storage() in self.from_weights for x in inputs)
            for x in outputs:
                (self.from_weights.add if derived else self.from_weights.discard)(x.untyped_storage())
        return result

    def pack(self, tensor: Tensor) -> _Held:
        self.held.add(held := _Held(tensor))
        return held

    def size(self, held: Iterable[_Held]) -> Saved:
        storages = {x.storage for x in held} - self.weights
        copies = sum(x.nbytes() for x in storages if x in self.from_weights)
        return Saved(sum(x.nbytes() for x in storages) - copies, copies)

    def checkpoint(self, block: Callable[..., Any], *args: Any, **_: Any) -> Any:
        """Count a checkpointed block. All blocks keep their inputs, but only one at a time keeps its activations."""
        self.block_inputs += map(_Held, _tensors(args))
        outer, self.held = self.held, weakref.WeakSet()
        result = block(*args)
        self.largest_block = max(self.largest_block, list(self.held), key=lambda held: sum(self.size(held)))
        self.held = outer
        return result

    def backward(self, *_: Any, **__: Any) -> None:
        self.peak = max(self.peak, self.size([*self.held, *self.block_inputs, *self.largest_block]), key=sum)
        self.held, self.block_inputs, self.largest_block = weakref.WeakSet(), [], []


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def saved_for_backward(passes: Callable[[], object], weights: Iterable[Tensor]) -> Saved:
    """Return the peak of saved bytes at the start of a backward pass, which is not run. A storage counts once."""
    counter = _Counter(weights)
    with (
        mock.patch("torch.autograd.backward", counter.backward),
        mock.patch("torch.utils.checkpoint.checkpoint", counter.checkpoint),
        torch.autograd.graph.saved_tensors_hooks(counter.pack, lambda held: held),
        counter,
    ):
        passes()
    return counter.peak


class _LikeCuda(TorchFunctionMode):
    """The differences between torch's CPU and CUDA operations that change what is saved."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is F.dropout and kwargs["training"] and kwargs["p"]:  # A mask of bytes, not of floats.
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if name in FLOAT32_ON_CUDA and torch.is_autocast_enabled("cpu"):
            args = [x.float() if isinstance(x, Tensor) and x.dtype == torch.bfloat16 else x for x in args]
        return func(*args, **kwargs)


def _copy(tensor: Tensor, memo: Any) -> Tensor:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype)
    return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy


@contextmanager
def without_data(like_cuda: bool = True) -> Iterator[None]:
    """Make new tensors fake CPU tensors. Autocast and flash attention apply to those, but not to meta tensors."""
    with ExitStack() as stack:
        # A module of fake tensors can be neither moved nor copied as it is, and has no values to initialise.
        stack.enter_context(mock.patch.object(nn.Module, "to", lambda module, *_, **__: module))
        stack.enter_context(mock.patch.object(FakeTensor, "__deepcopy__", _copy))
        for name in ("uniform_", "normal_", "trunc_normal_", "kaiming_uniform_", "kaiming_normal_", "zeros_", "ones_"):
            stack.enter_context(mock.patch.object(nn.init, name, lambda tensor, *_, **__: tensor))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        if like_cuda:  # The packages have kernels of their own for a CPU, which save other tensors.
            stack.enter_context(mock.patch.object(FakeTensor, "is_cpu", False))
            stack.enter_context(_LikeCuda())
        yield
