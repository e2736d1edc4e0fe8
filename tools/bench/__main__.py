"""Run benchmarks and print their tables. Without names: those of speed, which take a few minutes."""

import argparse
import importlib
from pathlib import Path

from tools.bench.harness import Row, machine, markdown
from trainkeel.files import write_json

# A name, and the module that has a function of that name with _ for -.
SPEED = {
    "prefix-entropy": "tokenizer_speed",
    "quantizer": "tokenizer_speed",
    "guided-sampling": "tokenizer_speed",
    "mdn-vs-sbi": "mdn_speed",
    "rl-vs-sheeprl": "rl_speed",
    "lsgm-probes": "lsgm_speed",
    "lsgm-backward": "lsgm_speed",
    "layered-cache": "layered_speed",
    "layered-sampling": "layered_speed",
    "layered-loading": "layered_speed",
}
QUALITY = {
    "tokenizer-cpu": "tokenizer_quality",
    "prologue-vs-2d": "tokenizer_quality",
    "mdn-tasks": "mdn_quality",
    "mdn-slcp-peers": "mdn_quality",
    "rl-tasks": "rl_quality",
    "rl-catch": "rl_quality",
    "rl-vs-sb3": "rl_quality",
    "lsgm-cpu": "lsgm_quality",
    "lsgm-nvae": "lsgm_quality",
    "lsgm-mixture": "lsgm_quality",
    "layered-cpu": "layered_quality",
    "layered-clip-art": "layered_quality",
    "layered-lora": "layered_quality",
}


def main() -> None:
    known = SPEED | QUALITY
    parser = argparse.ArgumentParser(prog="tools/hatch run bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"speed, quality, or any of: {', '.join(known)}")
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write all rows here")
    args = parser.parse_args()
    groups = {"speed": list(SPEED), "quality": list(QUALITY)}
    names = [name for word in args.names or ["speed"] for name in groups.get(word, [word])]
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown benchmark {unknown[0]}")
    print(machine())
    everything: list[Row] = []
    for name in names:
        rows = getattr(importlib.import_module(f"tools.bench.{known[name]}"), name.replace("-", "_"))()
        print(f"\n{name}\n\n{markdown(rows)}", flush=True)
        everything += [{"name": name, **row} for row in rows]
    if args.json:
        write_json(args.json, everything)


if __name__ == "__main__":
    main()
