"""CUDA graphs, for loops of kernels so small that launching them takes longer than running them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

WARM_UPS = 2  # Libraries choose kernels and take workspaces on a first call, which a capture does not allow.


class _Recording(NamedTuple):
    inputs: list[Tensor]
    outputs: Sequence[Tensor]
    replay: Callable[[], object]


class Graphs:
    """Records a function once for each shape of its arguments, and replays it after. Off CUDA it only calls it.

    A replay repeats kernels and runs no Python. So the function must not read a value back, draw random numbers or
    need a gradient; whatever varies must be an argument; and calling it twice must do no more than calling it once.
    """

    def __init__(self) -> None:
        self._recordings: dict[Hashable, _Recording] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A copy of a model has its weights elsewhere.

    def run(
        self, name: Hashable, function: Callable[..., Sequence[Tensor]], *args: Tensor, reads: Iterable[Tensor] = ()
    ) -> Sequence[Tensor]:
        """`function(*args)`, without gradients.

        Args:
            name: Tells this function, with the settings that it closes over, from others.
            reads: Further tensors that it uses, such as weights. They may change in place; if they move, it is
                recorded again.
        """
        if not can_capture(args[0]):
            with torch.no_grad():
                return function(*args)
        kind = args[0].device.type
        mixed, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        key = name, mixed, dtype, *((x.shape, x.dtype, x.device) for x in args), *(x.data_ptr() for x in reads)
        # A cached cast of a weight would be replayed stale, and a buffer from inference mode could not be refilled.
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(kind, dtype, mixed, cache_enabled=False):
            if key not in self._recordings:
                inputs = [x.clone() for x in args]
                self._recordings[key] = _Recording(inputs, *capture(lambda: function(*inputs), args[0].device))
            recording = self._recordings[key]
            for kept, x in zip(recording.inputs, args, strict=True):
                kept.copy_(x)
            recording.replay()
            return [x.clone() for x in recording.outputs]  # The next replay overwrites them.


def can_capture(x: Tensor) -> bool:
    return x.is_cuda and not torch.compiler.is_compiling() and not torch.cuda.is_current_stream_capturing()


def capture(work: Callable[[], Sequence[Tensor]], device: torch.device) -> tuple[Sequence[Tensor], Callable[[], None]]:
    """The tensors that `work` returns, and a function that fills them again."""
    with torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UPS):
                work()
        torch.cuda.current_stream().wait_stream(stream)
        # Other threads go on using the device: they pin batches, and write checkpoints.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = work()
    return outputs, graph.replay
