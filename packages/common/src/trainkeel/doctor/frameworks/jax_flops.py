"""Counts the FLOPs of the matmuls in a JAX trainer's step."""

import importlib
import math
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

jax: Any = importlib.import_module("jax")


def count_flops(step: Callable[[], object], trainer: Any, jitted: str) -> int:
    """Call `step` and return the FLOPs of its calls of one jitted function.

    Args:
        step: Runs a training step.
        trainer: The trainer whose step it is.
        jitted: The dotted path of attributes and keys from the trainer to that function.
    """
    *parents, name = jitted.split(".")
    owner = trainer
    for part in parents:
        owner = owner[part] if isinstance(owner, Mapping) else getattr(owner, part)
    function = getattr(owner, name)
    with mock.patch.object(owner, name, wraps=function) as watched:
        step()
    return sum(_flops(jax.make_jaxpr(function)(*call.args, **call.kwargs)) for call in watched.call_args_list)


def _flops(program: Any) -> int:
    """Add up a jaxpr's matmuls. XLA's own cost analysis would count a scan's body only once."""
    total = 0
    for equation in getattr(program, "jaxpr", program).eqns:
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            total += 2 * depth * math.prod(equation.outvars[0].aval.shape)
        inner = sum(_flops(value) for value in equation.params.values() if hasattr(value, "eqns"))
        total += inner * (equation.params["length"] if equation.primitive.name == "scan" else 1)
    return total
