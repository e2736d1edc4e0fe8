"""torch on one device."""

import gc
import importlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest import mock

from trainkeel.config.fast_paths import fast_paths_enabled
from trainkeel.config.run_keys import RunConfig
from trainkeel.doctor.checks import Failed, Skipped
from trainkeel.doctor.frameworks.base import OTHER_SIDE, SIDE, Framework, Work
from trainkeel.doctor.frameworks.torch_flops import count_flops
from trainkeel.doctor.frameworks.torch_noise import SharedNoise
from trainkeel.torch.kernels import cuda_graphs
from trainkeel.torch.kernels.matmul import linear
from trainkeel.torch.runtime import Runtime

torch: Any = importlib.import_module("torch")


class TorchFramework(Framework):
    """torch on the device that a run would take."""

    def __init__(self, device: str) -> None:
        self._runtime = Runtime(RunConfig(device=device))
        self.device = str(self._runtime.device)
        torch.ones(2, device=self.device).sum().item()  # A driver that does not fit torch's build fails here.
        self.description = f"torch {torch.__version__} on {self.device}"
        if self.kind == "cuda":
            gpu = torch.cuda.get_device_properties(self.device)
            toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
            self.description += f" ({gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}"
            self.description += f", {toolkit}, cuDNN {torch.backends.cudnn.version()})"

    def shared_noise(self) -> AbstractContextManager[object]:
        return SharedNoise()

    def require_bf16(self) -> None:
        if self.kind == "cuda" and self._runtime.config.precision != "bf16":  # On a GPU, auto takes it if it can.
            raise Skipped("this GPU has no bfloat16")

    @contextmanager
    def expecting_compilation(self) -> Iterator[None]:
        torch.compiler.reset()
        counts = importlib.import_module("torch._dynamo.utils").counters["stats"]
        before = counts["unique_graphs"]
        # Otherwise, compiled code would draw other random numbers than eager code.
        with importlib.import_module("torch._inductor.config").patch(fallback_random=True):
            yield
        if counts["unique_graphs"] == before:
            raise Failed("run.compile=true has compiled nothing")

    @contextmanager
    def expecting_graphs(self) -> Iterator[None]:
        if not cuda_graphs.can_capture(torch.empty(0, device=self.device)):
            raise Skipped("CUDA graphs need a CUDA device")
        if not fast_paths_enabled():
            raise Skipped("TRAINKEEL_FAST_PATHS=0 turns CUDA graphs off")
        with mock.patch.object(cuda_graphs, "capture", wraps=cuda_graphs.capture) as capture:
            yield
        if not capture.called:
            raise Failed("no CUDA graph was recorded")

    def count_flops(self, step: Work, trainer: Any, jitted: str) -> float:
        return count_flops(step)

    def matmuls(self, precision: str) -> tuple[int, list[Work]]:
        side, dtype = SIDE.get(self.kind, OTHER_SIDE), torch.bfloat16 if precision == "bf16" else torch.float32
        a, b, out = torch.randn(3, side, side, dtype=dtype, device=self.device)
        return side, [partial(torch.mm, a, b, out=out), partial(linear, a, b)]

    def wait(self) -> None:
        if self.is_accelerator:
            torch.accelerator.synchronize(self.device)

    def release_memory(self) -> None:
        if self.kind == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
