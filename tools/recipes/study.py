"""What the recipes share: their options, runs that count their CPU time, and the spread over seeds."""

import argparse
import json
import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from trainkeel import Image, UserError, write_report


def main(recipe: Callable[[Path, bool, int], object], about: str | None, argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the folder of all runs; repeat to continue")
    parser.add_argument("--tiny", action="store_true", help="the real code in seconds; its figures mean nothing")
    parser.add_argument("--seeds", type=int, help="runs on each side: by default 3, or 1 with --tiny; more extend it")
    args = parser.parse_args(argv)
    if args.seeds is not None and args.seeds < 1:
        parser.error(f"--seeds must be at least 1, got {args.seeds}")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("trainkeel").setLevel(logging.INFO)
    try:
        recipe(args.out, args.tiny, args.seeds or (1 if args.tiny else 3))
    except UserError as error:
        parser.exit(2, f"{error}\n")
    print((args.out / "report.html").absolute())


def complete(train: Callable[..., dict[str, Any]], out: Path, **options: Any) -> float:
    """Train the run in `out` to its end, and return the CPU seconds of the calls that moved it on.

    The time of a call that is killed is not counted.
    """
    file, began = out / "cpu_time.json", time.process_time()
    results = train(out=out, **options)
    spent = json.loads(file.read_text()) if file.exists() else {"step": 0, "seconds": 0.0}
    if results["step"] > spent["step"]:
        spent = {"step": results["step"], "seconds": spent["seconds"] + time.process_time() - began}
        (partial := file.with_suffix(".tmp")).write_text(json.dumps(spent))
        partial.replace(file)
    if results["status"] != "finished":  # Half a run must not enter a comparison.
        raise SystemExit(f"{out} stopped at step {results['step']}; the same command continues")
    return float(spent["seconds"])


def with_error(values: Sequence[float], digits: int) -> str:
    """Format the mean, with its standard error if there are several values."""
    error = f" ± {stdev(values) / math.sqrt(len(values)):.{digits}f}" if len(values) > 1 else ""
    return f"{fmean(values):.{digits}f}{error}"


def in_rows(rows: Iterable[np.ndarray], columns: int = 20) -> Image:
    """Return one picture in which each row shows the first images of one uint8 [N, H, W, C] array."""
    return Image(np.vstack([np.hstack(list(row[:columns])) for row in rows]))


def publish(out: Path, title: str, sections: dict[str, Any], figures: dict[str, Any]) -> dict[str, Any]:
    """Write the report on all runs below `out`, with `sections` first, and each seed's `figures` beside it."""
    (out / "comparison.json").write_text(json.dumps(figures, indent=1))
    write_report(out, title=title, sections=sections)
    return figures
