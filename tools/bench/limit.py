"""How near each trainer's step comes to the machine's matrix-multiply rate, and where the rest of its time goes."""

import statistics
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from tools.bench.harness import Row, Work, added_megabytes, device, in_turns, spread
from tools.bench.trainers import KINDS, ready, stepper
from trainkeel.doctor.frameworks.base import OTHER_SIDE, SIDE
from trainkeel.doctor.frameworks.torch_flops import count_flops as count_flops
from trainkeel.doctor.plan import find_plans, read_plan
from trainkeel.torch.kernels import linear

TARGETS = {"fp32": 0.8, "bf16": 0.5}  # Of the mid-size transformers.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def _jax_flops(step: Work, trainer: Any) -> int:
    from trainkeel.doctor.frameworks import jax_flops

    return jax_flops.count_flops(step, trainer, read_plan(find_plans()["mdn-jax"]).trainers["posterior"].jitted)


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
    side = SIDE.get(device().type, OTHER_SIDE)
    a, b, out = torch.randn(3, side, side, dtype=DTYPES[precision], device=device())

    def products(multiply: Any) -> None:
        for _ in range(4):
            multiply(a, b)

    with ready(name, size, {"run.precision": precision}) as trainer:
        step = stepper(trainer)
        if name == "posterior":
            flops, where = _jax_flops(step, trainer), {}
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
