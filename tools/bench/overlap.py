"""Draw docs/overlap.png: a prior's backward pass and its all-reduces, from a real trace on two CPU ranks.

OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 -m tools.bench.overlap
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

PICTURE = Path(__file__).parents[2] / "docs" / "overlap.png"
BACKWARD = "autograd::engine::evaluate_function: "


class Span(NamedTuple):
    name: str
    start: float  # In milliseconds from the start of the step.
    length: float


class Step(NamedTuple):
    backward: list[Span]  # The operations that compute gradients.
    launches: list[Span]  # The calls that start a bucket's all-reduce.
    all_reduces: list[Span]  # The same all-reduces, as gloo's threads run them.


def read_steps(trace: Path) -> list[Step]:
    """Return the backward passes and the buckets' all-reduces of each step in a trace of `run.profile`."""
    events = sorted((x for x in json.loads(trace.read_text())["traceEvents"] if x["ph"] == "X"), key=lambda x: x["ts"])
    steps = []
    for step in (x for x in events if x["name"] == "step"):
        inside = (x for x in events if step["ts"] <= x["ts"] <= step["ts"] + step["dur"])
        spans = [Span(x["name"], (x["ts"] - step["ts"]) / 1000, x["dur"] / 1000) for x in inside]
        nodes = [x for x in spans if x.name.startswith(BACKWARD)]
        hooks = [x for x in nodes if x.name.endswith("AccumulateGrad")]  # DDP starts a bucket from such a node.
        calls = [x for x in spans if x.name == "c10d::allreduce_"]
        runs = [x for x in spans if x.name == "gloo:all_reduce"]
        of_ddp = [i for i, x in enumerate(calls) if any(0 <= x.start - hook.start <= hook.length for hook in hooks)]
        buckets = of_ddp[:-1]  # The last call only counts the parameters that were used.
        backward = [x for x in nodes if not x.name.endswith("AccumulateGrad")]
        steps.append(Step(backward, [calls[i] for i in buckets], [runs[i] for i in buckets]))
    return steps


def draw(step: Step, title: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.6), layout="constrained")
    axes, began = figure.subplots(), step.backward[0].start
    ended = step.backward[-1].start + step.backward[-1].length - began
    axes.barh("backward pass", ended, color="#4477aa")
    for number, span in enumerate(step.all_reduces, 1):
        axes.barh(f"all-reduce of bucket {number}", span.length, left=span.start - began, color="#ee7733")
    axes.axvline(ended, color="grey", linestyle=":")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("milliseconds")
    axes.set_title(title, fontsize=10)
    figure.savefig(PICTURE, dpi=100)


def main() -> None:
    import tokenizer_train
    from trainkeel.torch import Runtime

    runtime = Runtime()
    folder = Path(runtime.on_main(tempfile.mkdtemp))
    data = np.random.default_rng(0).integers(256, size=(40, 28, 28, 3), dtype=np.uint8), np.arange(40) % 2
    keys = {"batch_size": 8, "eval.images": 2, "eval.samples": 0, "eval.shown": 0, "run.device": "cpu"}
    tokenizer_train.train(folder / "tokenizer", preset="tiny", data=data, overrides=keys | {"run.steps": 1})
    keys |= {"model.layers": 8, "model.dim": 512, "model.heads": 8, "run.steps": 3, "run.profile": 1}
    tokenizer_train.train_prior(folder / "tokenizer", folder / "prior", data=data, overrides=keys)
    if runtime.is_main:
        (step,) = read_steps(next(folder.rglob("trace.json")))
        draw(step, f"Rank 0 of {runtime.size} CPU ranks, in one step of a prior with 8 layers of width 512")
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
