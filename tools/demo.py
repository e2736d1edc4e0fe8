"""Train every package's demo preset, split a poster, and print the path of one report on all of that."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image as Picture

from trainkeel import Image, write_report

POSTER = Path(__file__).parents[1] / "examples" / "poster.jpg"
# A run's name, its module and its arguments, in which {out} is the folder of all runs.
RUNS = [
    ("tokenizer", "tokenizer_train", "train"),
    ("prior", "tokenizer_train", "train-prior --from {out}/tokenizer"),
    ("vae", "lsgm_utils", "train"),
    ("score-prior", "lsgm_utils", "train-prior --from {out}/vae"),
    ("posterior", "mdn_jax", "train"),
    ("agent", "rl_tools", "train"),
    ("layers", "layered_flux", "train"),
]


def run(module: str, words: list[str]) -> int:
    print("$", module.replace("_", "-"), *words, file=sys.stderr)
    return subprocess.run([sys.executable, "-m", module, *words], stdout=subprocess.DEVNULL).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/demo"))
    parser.add_argument("--preset", default="demo")
    parser.add_argument("--fresh", action="store_true", help="start again, and do not continue an earlier demo")
    args = parser.parse_args()
    for name, module, arguments in RUNS:
        if args.fresh:
            shutil.rmtree(args.out / name, ignore_errors=True)
        words = [*(word.format(out=args.out) for word in arguments.split()), "--preset", args.preset]
        words += ["--out", str(args.out / name)]
        if status := run(module, words):
            return status
    if status := run("layered_flux", ["decompose", str(POSTER), "--out", str(args.out), "--format", "png,psd,svg"]):
        return status
    result = args.out / POSTER.stem
    print(f"Drag the poster's layers about in {(result / 'index.html').absolute()}", file=sys.stderr)
    sections = {"A poster, split without boxes": Image(np.asarray(Picture.open(result / "contact_sheet.png")))}
    runs = [args.out / name for name, _, _ in RUNS]
    print(write_report(runs, args.out / "report.html", title="The trainkeel demo", sections=sections).absolute())
    return 0


if __name__ == "__main__":
    sys.exit(main())
