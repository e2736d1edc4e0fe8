"""What a GPU would notice, on a machine without one."""

import contextlib
import inspect
import traceback
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainkeel.torch import runtime
from trainkeel.torch.kernels import cuda_graphs as graphs

aten = torch.ops.aten
# Their result's shape depends on values, so the host waits for them.
SHAPED_BY_VALUES = {aten.nonzero, aten.masked_select, aten.bincount, aten._unique2, aten.equal}


def tensors(*trees):
    return [x for x in tree_leaves(trees) if isinstance(x, torch.Tensor)]


def caller():
    """Return the name of the innermost function of our packages on the stack."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    code = next(code for code in codes if "/packages/" in code.co_filename)
    return code.co_qualname.partition(".<locals>")[0]


class Watch(TorchDispatchMode):
    """Takes meta for the GPU. Notes where the host reads from it, and gets zeros; and where CPU tensors stray in."""

    def __init__(self):
        super().__init__()
        self.waits, self.strays = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, op = kwargs or {}, func.overloadpacket
        if not any(x.is_meta for x in tensors(args, kwargs)):
            return func(*args, **kwargs)
        if op in (aten.to, aten.item, aten.is_nonzero):  # Inference mode hands them over whole.
            with self:
                return func.decompose(*args, **kwargs)
        if op is aten._local_scalar_dense:
            self.waits.append(caller())
            return torch.zeros((), dtype=args[0].dtype).item()
        if op is aten._to_copy and kwargs.get("device") == torch.device("cpu"):
            self.waits.append(caller())
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        masks = op in (aten.index, aten.index_put_) and any(x.dtype == torch.bool for x in tensors(args[1]))
        if op in SHAPED_BY_VALUES or masks or (op is aten.copy_ and args[0].is_cpu):
            self.waits.append(caller())
        elif op is not aten.copy_ and any(x.is_cpu and x.ndim for x in tensors(args, kwargs)):
            self.strays.append(f"{op} in {caller()}")
        return func(*args, **kwargs)


class _Uploads(TorchFunctionMode):
    """`torch.tensor(values, device=...)` waits for the device too."""

    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) and result.is_meta:
            self.watch.waits.append(caller())
        return result


@contextlib.contextmanager
def meta_for_gpu():
    """Runs get the meta device, and the few parts of torch that refuse it take it for another."""
    generator, autocast = torch.Generator, torch.autocast.__init__

    class Generator(generator):
        def __new__(cls, device="cpu"):
            return generator()

    def autocast_anywhere(self, device_type, *args, **kwargs):
        autocast(self, "cpu" if device_type == "meta" else device_type, *args, **kwargs)

    with (
        mock.patch.object(runtime, "_device", lambda name: torch.device("meta")),
        mock.patch("torch.Generator", Generator),
        mock.patch("torch.autocast.__init__", autocast_anywhere),
        mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
        mock.patch("torch.nn.utils.clip_grad._device_has_foreach_support", lambda device: True),
        mock.patch("torch.nn.utils.clip_grad._has_foreach_support", lambda tensors, device: True),
        Watch() as watch,
        _Uploads(watch),
    ):
        yield watch


class _Tape(TorchDispatchMode):
    """Like a CUDA graph: it repeats kernels on the same memory, with every Python value as it was."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.overloadpacket not in {aten._local_scalar_dense, aten.lift_fresh, *SHAPED_BY_VALUES}, func
        assert torch.Tag.nondeterministic_seeded not in func.tags or "attention" in str(func), func
        result = func(*args, **kwargs or {})
        self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.calls:
                given = {x.untyped_storage().data_ptr() for x in tensors(args, kwargs)}
                for old, new in zip(tensors(result), tensors(func(*args, **kwargs)), strict=True):
                    if old.untyped_storage().data_ptr() not in given:
                        old.copy_(new)


@contextlib.contextmanager
def taped_graphs():
    """`Graphs` records and replays on the CPU. Yields the tapes so far."""
    tapes = []

    def capture(work, device):
        work()
        with _Tape() as tape:
            outputs = work()
        tapes.append(tape)
        return outputs, tape.replay

    with mock.patch.object(graphs, "can_capture", lambda x: True), mock.patch.object(graphs, "capture", capture):
        yield tapes
