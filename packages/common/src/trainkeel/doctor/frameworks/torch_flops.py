"""Counts the FLOPs of the matmuls, convolutions and attention in a piece of torch code."""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

torch: Any = importlib.import_module("torch")


def count_flops(work: Callable[[], object]) -> int:
    """Call `work` and return its FLOPs, with those of any backward pass in it."""
    counter = importlib.import_module("torch.utils.flop_counter").FlopCounterMode(
        display=False, custom_mapping=_uncounted()
    )
    # The math backend would also compute the masked scores, which the result does not need.
    with mock.patch("trainkeel.torch.kernels.attention_backend.MAX_SCORES", 0), counter:
        work()
    return int(counter.get_total_flops())


def _uncounted() -> dict[Any, Callable[..., int]]:
    """Return formulas for what torch's counter leaves out: CPU attention, oneDNN's matmuls and in-place ones.

    The counter passes shapes in place of tensors.
    """
    aten = torch.ops.aten
    formulas: dict[Any, Callable[..., int]] = {
        aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, p=0, causal=False, **_: _attention_flops(
            2, q, k, causal
        ),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda grad, q, k, *rest, **_: _attention_flops(
            4, q, k, rest[4]
        ),
        aten.addmm_: lambda _, a, b, **__: 2 * math.prod(a) * b[-1],
    }
    if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        formulas[torch.ops.mkldnn._linear_pointwise] = lambda x, weight, *_, **__: 2 * math.prod(x) * weight[0]
    return formulas


def _attention_flops(matmuls: int, q: Sequence[int], k: Sequence[int], causal: bool) -> int:
    """Count the necessary FLOPs only, without the masked half and the scores that the backward pass recomputes."""
    return matmuls * 2 * math.prod(q) * k[-2] // (2 if causal else 1)
