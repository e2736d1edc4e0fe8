"""How near each trainer's step comes to the machine's matrix-multiply rate, and where the rest of its time goes."""

import math
import statistics
from collections import Counter
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.flop_counter import FlopCounterMode

from tools.bench.harness import Row, Work, added_megabytes, device, in_turns, spread
from tools.bench.trainers import KINDS, ready, stepper
from trainkeel.torch.kernels import linear

TARGETS = {"fp32": 0.8, "bf16": 0.5}  # Of the mid-size transformers.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
SIDE = {"cpu": 1024, "cuda": 8192}  # Of square matrices that reach the device's full rate.
aten: Any = torch.ops.aten


def _attention_flops(products: int, q: torch.Size, k: torch.Size, causal: bool) -> int:
    """Count the necessary FLOPs only, without the masked half and the scores that the backward pass recomputes."""
    return products * 2 * math.prod(q) * k[-2] // (2 if causal else 1)


# Torch's counter leaves out CPU attention, oneDNN's matmuls and in-place ones. It passes shapes instead of tensors.
UNCOUNTED = {
    aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, p=0, causal=False, **_: _attention_flops(
        2, q, k, causal
    ),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda grad, q, k, *rest, **_: _attention_flops(
        4, q, k, rest[4]
    ),
    torch.ops.mkldnn._linear_pointwise: lambda x, weight, *_, **__: 2 * math.prod(x) * weight[0],
    aten.addmm_: lambda _, a, b, **__: 2 * math.prod(a) * b[-1],
}


def count_flops(work: Work) -> int:
    # The math backend would also compute the masked scores, which the result does not need.
    flash = mock.patch("trainkeel.torch.kernels.attention_backend.MAX_SCORES", 0)
    with flash, FlopCounterMode(display=False, custom_mapping=UNCOUNTED) as counter:
        work()
    return int(counter.get_total_flops())


def _jax_flops(trainer: Any) -> float:
    """Return a step's FLOPs. XLA's cost analysis counts the scan's body only once, plus the validation pass."""
    import jax

    updater, flops = trainer.updaters["first"], list[float]()
    advance = updater.advance

    def analysed(*args: Any) -> Any:
        learner, frozen, _, validation, _ = args
        whole = jax.jit(updater._advance).lower(*args)
        held_out = jax.jit(updater._validation_loss).lower(frozen | {"first": learner.average}, validation)
        costs: list[Any] = [part.cost_analysis() for part in (whole, held_out)]
        flops.extend(cost["flops"] for cost in costs)
        return advance(*args)

    updater.advance = analysed
    trainer.step(1)
    updater.advance = advance
    return float((flops[0] - flops[1]) * trainer.timetable.updates + flops[1])


def _kind_of(operator: str) -> str:
    if "attention" in operator:
        return "attention"
    if operator.endswith(("mm", "mm_", "mv", "linear_pointwise")) or ("conv" in operator and "convert" not in operator):
        return "matmuls"
    return "other operators" if operator.startswith("aten::") else "Python"


def breakdown(work: Work) -> Row:
    """Return each kind of operator's percentage of one profiled call. On a GPU, only kernel time counts."""
    on_gpu = device().type == "cuda"
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as found, record_function("all"):
        work()
    times = Counter(dict.fromkeys(("matmuls", "attention", "other operators", "Python"), 0))
    for event in found.key_averages():
        if event.device_type.name == "CPU":
            times[_kind_of(event.key)] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
    return {f"{kind}, %": round(100 * time / times.total()) for kind, time in times.items()}


def share(name: str, size: str, precision: str) -> Row:
    side = SIDE.get(device().type, 2048)
    a, b, out = torch.randn(3, side, side, dtype=DTYPES[precision], device=device())

    def products(multiply: Any) -> None:
        for _ in range(4):
            multiply(a, b)

    with ready(name, size, {"run.precision": precision}) as trainer:
        step = stepper(trainer)
        if name == "posterior":
            flops, where = _jax_flops(trainer), {}
        else:
            # Batches of designs differ in length, so the step that is counted is also the one that is timed.
            step = partial(trainer.step, 2) if name == "flux" else step
            step()
            flops, where = count_flops(step), breakdown(step)
        libraries = (partial(products, multiply) for multiply in (partial(torch.mm, out=out), linear))
        steps, *times = in_turns(step, *libraries, repeats=5 if size == "mid" else 9)
        megabytes = added_megabytes(step)
    default, ours = ([4 * 2 * side**3 / seconds for seconds in found] for found in times)
    rates = max(default, ours, key=statistics.median)  # The limit is the faster library's.
    row = {"case": f"{name}, {size}, {precision}", "GFLOP": flops / 1e9, "step, s": spread(steps), "MB": megabytes}
    row["rate, GFLOP/s"] = round(statistics.median(rates) / 1e9)
    row["of torch.mm's"] = flops / statistics.median(steps) / statistics.median(default)
    row["ratio"] = statistics.median(flops / seconds / rate for seconds, rate in zip(steps, rates, strict=True))
    row["target"] = TARGETS[precision] if size == "mid" and name in ("tokenizer", "prior", "flux") else None
    return {"peer": "the rate"} | row | where


def matmul_share() -> list[Row]:
    # A CPU without bfloat16 instructions emulates them, which is very slow and says nothing about our code.
    has_bf16 = device().type != "cpu" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    cases = [(name, "mid", precision) for name in KINDS for precision in (DTYPES if has_bf16 else ["fp32"])]
    return [share(*case) for case in cases if (case[0], case[2]) != ("posterior", "bf16")]  # mdn-jax refuses bf16.
