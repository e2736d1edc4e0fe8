"""Run benchmarks and print their tables. Without names: the group speed, which holds every speed target."""

import argparse
import importlib
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from tools.bench.tables import fill, markdown, missed
from trainkeel.io.atomic import write_json

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
# A name, and the module that has a function of that name with _ for -.
SPEED = {
    "loop-overhead": "core_loop",
    "loop-vs-lightning": "core_loop",
    "checkpoint-stall": "core_checkpoint",
    "matmul-share": "limit",
    "help-time": "commands",
    "demo-time": "commands",
    "prefix-entropy": "tokenizer_speed",
    "quantizer": "tokenizer_speed",
    "guided-sampling": "tokenizer_speed",
    "scalar-quantizers": "tokenizer_photos",
    "mdn-vs-sbi": "mdn_speed",
    "rl-vs-sheeprl": "rl_speed",
    "lsgm-probes": "lsgm_speed",
    "lsgm-backward": "lsgm_speed",
    "layered-cache": "layered_speed",
    "layered-sampling": "layered_speed",
    "layered-loading": "layered_speed",
    "poster-time": "layered_posters",
    "poster-memory": "layered_posters",
}
QUALITY = {
    "tokenizer-cpu": "tokenizer_quality",
    "prologue-vs-2d": "tokenizer_quality",
    "tokenizer-photos": "tokenizer_photos",
    "quantizer-table": "tokenizer_photos",
    "mdn-tasks": "mdn_quality",
    "mdn-sbibm": "mdn_sbibm",
    "mdn-sbibm-rounds": "mdn_sbibm",
    "mdn-sbibm-peers": "mdn_sbibm",
    "mdn-misfit": "mdn_checks",
    "mdn-missing": "mdn_checks",
    "rl-tasks": "rl_quality",
    "rl-catch": "rl_quality",
    "rl-control": "rl_control",
    "rl-control-classic": "rl_control",
    "rl-exploration": "rl_control",
    "rl-imagine": "rl_deploy",
    "rl-onnx": "rl_deploy",
    "rl-vs-sb3": "rl_quality",
    "lsgm-cpu": "lsgm_quality",
    "lsgm-conditional": "lsgm_quality",
    "lsgm-nvae": "lsgm_quality",
    "lsgm-mixture": "lsgm_quality",
    "inpainting": "image_editing",
    "anomalies": "image_editing",
    "layered-cpu": "layered_quality",
    "layered-clip-art": "layered_quality",
    "layered-lora": "layered_quality",
    "sweep-search": "sweeps",
}
GROUPS = {
    "speed": SPEED,
    "compile": {"compiled-steps": "compiled"},
    "data": {"data-growth": "data_growth"},
    "quality": QUALITY,
}
KNOWN = {name: module for group in GROUPS.values() for name, module in group.items()}


def measure(name: str) -> list[dict[str, Any]]:
    from tools.bench.harness import machine
    from trainkeel.torch import Runtime

    common = {"name": name, "peer": None, "machine": machine()}
    with Runtime().activated():  # torch is set up as for a run, for both sides alike.
        rows = getattr(importlib.import_module(f"tools.bench.{KNOWN[name]}"), name.replace("-", "_"))()
    return [common | row | {key: row.get(key) for key in ("ratio", "target")} | {"name": name} for row in rows]


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/hatch run bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(GROUPS)}, or any of: {', '.join(KNOWN)}")
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write all rows here")
    parser.add_argument("--write", action="store_true", help="put the rows into the tables of docs/benchmarks.md")
    parser.add_argument("--rows", metavar="FILE", type=Path, action="append", default=[], help="add a --json's rows")
    args = parser.parse_args()
    words = args.names or ([] if args.rows else ["speed"])
    names = list(dict.fromkeys(name for word in words for name in GROUPS.get(word, [word])))
    if unknown := [name for name in names if name not in KNOWN]:
        parser.error(f"unknown benchmark {unknown[0]}")
    try:
        rows = [row for path in args.rows for row in json.loads(path.read_text()) if row["name"] not in names]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"--rows takes a file that --json wrote: {error}")

    failed = []
    for name in names:
        began = time.monotonic()
        # A process for each, so that none inherits another's heap, caches or peers.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            future = pool.submit(importlib.import_module("tools.bench.__main__").measure, name)
        if failure := future.exception():
            print(f"{name} failed: {failure.__cause__ or failure}", file=sys.stderr)
            failed.append(name)
            continue
        rows += (new := future.result())
        print(f"\n{name}: {new[0]['machine']}; took {time.monotonic() - began:.0f} s\n\n{markdown(new)}", flush=True)
        if args.json:  # Each time, since a group takes long.
            write_json(args.json, rows)
    if args.json:
        write_json(args.json, rows)
    if args.write:
        PAGE.write_text(fill(PAGE.read_text(), rows))
    # A quality benchmark has no ratio, so its reader compares it with its target.
    targets = [row for row in rows if row["target"] is not None and row["ratio"] is not None]
    print(f"\n{len(targets) - sum(map(missed, targets))} of {len(targets)} targets met")
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
