"""`jax.jit` with our compiler options: a shorter wait on a CPU, and the kernels that `run.deterministic` asks for."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import jax

from trainkeel.config import fast_paths_enabled

# On a CPU, compiling these small networks takes longer than running them, and these options nearly halve that time.
# They go to each call, since JAX's global config is the user's.
QUICK: dict[str, Any] = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": os.cpu_count() or 1,
    "xla_backend_optimization_level": 1,
}
# XLA reads XLA_FLAGS once for the whole process, so these go to each call too. They also turn off autotuning.
DETERMINISTIC: dict[str, Any] = {"xla_gpu_deterministic_ops": True, "xla_gpu_exclude_nondeterministic_ops": True}
_deterministic = ContextVar("deterministic", default=False)


@contextmanager
def deterministic_kernels(enabled: bool) -> Iterator[None]:
    """Choose whether `compiled` functions use only kernels that repeat bit for bit, inside a block."""
    token = _deterministic.set(enabled)
    try:
        yield
    finally:
        _deterministic.reset(token)


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


@jax.jit
def _probe() -> int:
    """Return a tracer when called inside another `jit`, even if all arguments are concrete."""
    return 0


@cache
def _quick_works() -> bool:
    try:
        _probe.lower().compile(QUICK)
    except Exception:  # Another version of XLA has other options.
        return False
    return jax.default_backend() == "cpu"


def compiled(function: Callable[..., Any], static: tuple[int, ...] = (), quick: bool = True) -> Callable[..., Any]:
    """Return the jitted function.

    `static` are the positions of its static arguments. Without `quick`, it gets all of XLA's optimisations on a CPU.
    """

    @cache
    def jitted(quickly: bool, deterministic: bool) -> Any:
        options = (QUICK if quickly else {}) | (DETERMINISTIC if deterministic else {})
        return jax.jit(function, static_argnums=static, compiler_options=options or None)

    def call(*args: Any) -> Any:
        if is_traced(args, _probe()):  # JAX takes compiler options only for the outermost `jit`.
            return jitted(False, False)(*args)
        return jitted(quick and fast_paths_enabled() and _quick_works(), _deterministic.get())(*args)

    return call
