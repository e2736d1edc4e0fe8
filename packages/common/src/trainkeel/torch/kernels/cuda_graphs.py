"""CUDA graphs, for loops whose kernels are so small that launching them takes longer than running them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainkeel.torch.kernels.switch import use_fast_path

WARM_UPS = 2  # Libraries choose kernels and allocate workspaces on a first call, which a capture does not allow.


class _Recording(NamedTuple):
    inputs: list[Tensor]
    outputs: Sequence[Tensor]
    replay: Callable[[], object]


class Graphs:
    """Records a function once for each shape of its arguments, and replays the recording on later calls.

    Without CUDA, or with fast paths turned off, the function is simply called.

    A replay repeats the kernels and runs no Python. So the function must not read a value back to the host, draw random
    numbers or need a gradient. Everything that varies must be an argument, and calling it twice must have the same
    effect as calling it once.
    """

    def __init__(self) -> None:
        self._recordings: dict[Hashable, _Recording] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A copy starts empty, since a copied model has its weights at other addresses.

    def run(
        self, name: Hashable, function: Callable[..., Sequence[Tensor]], *args: Tensor, reads: Iterable[Tensor] = ()
    ) -> Sequence[Tensor]:
        """Return `function(*args)`, computed without gradients.

        Args:
            name: A key that identifies the function, together with any settings that it closes over.
            function: The function to record.
            *args: Its arguments.
            reads: Other tensors that it uses, such as weights. They may change in place. If one moves in memory, the
                function is recorded again.
        """
        if not (can_capture(args[0]) and use_fast_path()):
            with torch.no_grad():
                return function(*args)
        kind = args[0].device.type
        mixed, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        signature = tuple((x.shape, x.dtype, x.device) for x in args)
        key = name, mixed, dtype, signature, tuple(x.data_ptr() for x in reads)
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
    """Record `work`. Return its output tensors, and a function that computes them again in place."""
    with torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UPS):
                work()
        torch.cuda.current_stream().wait_stream(stream)
        # The mode is thread-local because other threads keep using the device, to pin batches and write checkpoints.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = work()
    return outputs, graph.replay
