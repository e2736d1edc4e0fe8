"""Confines changes of process-wide settings to the public call that needs them."""

import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
_call: ContextVar[ExitStack | None] = ContextVar("call", default=None)  # What the innermost call undoes at its end.


def restores_settings(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function restore the global generators, and whatever it has passed to `until_call_ends`, as it ends."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with ExitStack() as stack:
            stack.callback(_call.reset, _call.set(stack))
            _restore_generators_later(stack)
            return function(*args, **kwargs)

    return call


def until_call_ends(setting: AbstractContextManager[Any]) -> bool:
    """Enter a context for the rest of the innermost `restores_settings` call. Without one, only return False."""
    if (stack := _call.get()) is not None:
        stack.enter_context(setting)
    return stack is not None


@contextmanager
def assigned(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an attribute a value inside a block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def default_variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable inside a block, unless the user has set it."""
    if name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)


def _restore_generators_later(stack: ExitStack) -> None:
    import numpy as np  # The command line imports this module, and `--help` must not wait for numpy.

    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state(legacy=False))
    if (torch := sys.modules.get("torch")) is None:
        return
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    # Reading a generator would start CUDA, which fixes the visible GPUs and keeps forked processes from using them.
    if torch.cuda.is_initialized() or torch.backends.mps.is_available():
        stack.enter_context(gpu_generators_restored())


@contextmanager
def gpu_generators_restored() -> Iterator[None]:
    """Restore torch's generator of every GPU after a block. This starts CUDA, but opens no context on a GPU."""
    devices = sys.modules["torch"].get_device_module()
    with ExitStack() as stack:
        with suppress(RuntimeError):  # A forked process cannot reach its parent's GPUs, nor change their generators.
            for index in range(devices.device_count()):
                stack.callback(devices.set_rng_state, devices.get_rng_state(index), index)
        yield
