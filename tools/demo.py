"""Train every package's demo preset, and print the path of one report on all of them."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from trainkeel import write_report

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
        print("$", module.replace("_", "-"), *words, file=sys.stderr)
        if status := subprocess.run([sys.executable, "-m", module, *words], stdout=subprocess.DEVNULL).returncode:
            return status
    runs = [args.out / name for name, _, _ in RUNS]
    print(write_report(runs, args.out / "report.html", title="The trainkeel demo").absolute())
    return 0


if __name__ == "__main__":
    sys.exit(main())
