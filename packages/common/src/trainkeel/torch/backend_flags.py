"""Sets torch's process-wide choice of kernels inside a block, and then restores the caller's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from trainkeel.scopes import assigned, default_variable

backends: Any = torch.backends  # Its attributes differ between torch's versions.


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Use only kernels that repeat bit for bit. An operation that has none raises a RuntimeError."""
    with ExitStack() as stack:
        # Older versions of torch refuse cuBLAS's matmuls without this.
        stack.enter_context(default_variable("CUBLAS_WORKSPACE_CONFIG", ":4096:8"))
        # Timing cuDNN's algorithms could pick another one in the next process, even among the deterministic ones.
        stack.enter_context(assigned(backends.cudnn, "benchmark", False))
        enabled = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        if warn_only or not enabled:  # With `warn_only`, attention would keep its nondeterministic backward pass.
            stack.callback(torch.use_deterministic_algorithms, enabled, warn_only=warn_only)
            torch.use_deterministic_algorithms(True)
        yield


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 in CUDA's matmuls and in cuDNN, whichever of torch's two interfaces the caller has used."""
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    with ExitStack() as stack:
        if hasattr(backends, "fp32_precision"):
            # Each operation inherits from CUDA as a whole, unless it has a value of its own. Only such values are
            # overwritten, since torch has no way to give an operation its initial state back.
            wanted = "tf32" if allowed else "ieee"
            for operation in (cudnn.conv, cudnn.rnn):  # cuDNN's older flag overwrites both, also in an inner block.
                stack.callback(_restore_precision, operation, operation.fp32_precision)
            with assigned(backends, "fp32_precision", "none"):
                stack.callback(setattr, cudnn, "fp32_precision", cudnn.fp32_precision)
                with assigned(cudnn, "fp32_precision", "none"):
                    stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            stack.enter_context(_matmul_flag(allowed))
            if _cudnn_flag() == (not allowed):  # `cudnn.flags` and autotuning read it, which raises if it disagrees.
                stack.enter_context(assigned(cudnn, "allow_tf32", allowed))
            cudnn.fp32_precision = wanted
            for operation in (matmul, cudnn.conv, cudnn.rnn):
                if operation.fp32_precision != wanted:
                    stack.enter_context(assigned(operation, "fp32_precision", wanted))
        else:  # Before torch 2.9, there are only the flags.
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            stack.enter_context(assigned(cudnn, "allow_tf32", allowed))
            matmul.allow_tf32 = allowed
        yield


def _restore_precision(operation: Any, precision: str) -> None:
    """Give an operation its precision back, by inheritance if that is enough."""
    for value in ("none", precision):
        if operation.fp32_precision != precision:
            operation.fp32_precision = value


def _cudnn_flag() -> bool | None:
    """Return cuDNN's older flag, or None if the caller has made it disagree with `fp32_precision`."""
    try:
        return bool(backends.cudnn.allow_tf32)
    except RuntimeError:
        return None


@contextmanager
def _matmul_flag(allowed: bool) -> Iterator[None]:
    """Set the older flag too. `torch.compile` reads it, and reading raises if it disagrees with `fp32_precision`."""
    matmul = backends.cuda.matmul
    try:
        before = matmul.allow_tf32
    except RuntimeError:
        before = matmul.fp32_precision != "tf32"
    try:
        medium = torch.get_float32_matmul_precision() == "medium"
    except RuntimeError:
        medium = False
    if before != allowed:
        matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        if before != allowed and medium:  # The flag alone would bring back "high".
            torch.set_float32_matmul_precision("medium")
        elif before != allowed:
            matmul.allow_tf32 = before
