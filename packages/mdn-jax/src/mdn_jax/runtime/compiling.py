"""`jax.jit` with a shorter wait on a CPU, where compiling these small networks takes longer than running them."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import jax

from trainkeel.config import fast_paths_enabled

# These options nearly halve the time to compile. They go to each call, since JAX's global config is the user's.
QUICK: dict[str, Any] = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": os.cpu_count() or 1,
    "xla_backend_optimization_level": 1,
}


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


def compiled(function: Callable[..., Any], static: tuple[int, ...] = ()) -> Callable[..., Any]:
    """Return the jitted function. `static` are the positions of its static arguments."""
    plain = jax.jit(function, static_argnums=static)
    quick = jax.jit(function, static_argnums=static, compiler_options=QUICK)

    def call(*args: Any) -> Any:
        outermost = not is_traced(args, _probe())  # JAX takes compiler options only for the outermost `jit`.
        return (quick if outermost and fast_paths_enabled() and _quick_works() else plain)(*args)

    return call
