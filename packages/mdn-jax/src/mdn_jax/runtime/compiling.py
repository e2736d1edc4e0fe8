"""`jax.jit` with a shorter wait on a CPU, where compiling these small networks takes longer than running them."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import jax

# They halve the time to compile. They go to each call: JAX's global config is the user's.
QUICK: dict[str, Any] = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": os.cpu_count() or 1,
    "xla_backend_optimization_level": 1,
}


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


@jax.jit
def _probe() -> int:
    """Gives a tracer inside another `jit`, even if all arguments are concrete."""
    return 0


@cache
def _quick_works() -> bool:
    try:
        _probe.lower().compile(QUICK)
    except Exception:  # Another version of XLA has other options.
        return False
    return jax.default_backend() == "cpu"


def compiled(function: Callable[..., Any], static: tuple[int, ...] = ()) -> Callable[..., Any]:
    plain = jax.jit(function, static_argnums=static)
    quick = jax.jit(function, static_argnums=static, compiler_options=QUICK)

    def call(*args: Any) -> Any:
        outermost = not is_traced(args, _probe())  # Only there does JAX take options.
        return (quick if outermost and _quick_works() else plain)(*args)

    return call
