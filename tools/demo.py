"""Split a poster and train every package's demo preset. One report, whose path is printed, fills as they finish."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image as Picture

from trainkeel import Image, write_report
from trainkeel.training import usable_cores

POSTER = Path(__file__).parents[1] / "examples" / "poster.jpg"
MAX_WORKERS = 4  # Each takes up to 1 GB of memory, and more of them would hardly shorten the demo.
REFRESH_SECONDS = 10


class Stage(NamedTuple):
    """One command of the demo."""

    name: str  # Also the name of its folder.
    module: str
    verb: str
    after: str | None = None  # The stage whose model it builds on.


# In the order of the page.
STAGES = [
    Stage("poster", "layered_flux", "decompose"),
    Stage("tokenizer", "tokenizer_train", "train"),
    Stage("prior", "tokenizer_train", "train-prior", after="tokenizer"),
    Stage("vae", "lsgm_utils", "train"),
    Stage("score-prior", "lsgm_utils", "train-prior", after="vae"),
    Stage("posterior", "mdn_jax", "train"),
    Stage("agent", "rl_tools", "train"),
    Stage("layers", "layered_flux", "train"),
]
# Two quick stages give the first results. The longest follow, so that no core idles at the end.
STARTING_ORDER = ["poster", "vae", "tokenizer", "agent", "layers", "prior", "posterior", "score-prior"]


def arguments(stage: Stage, out: Path, preset: str) -> list[str]:
    """Return a stage's command line, without the program's name."""
    if stage.verb == "decompose":
        return [stage.verb, str(POSTER), "--out", str(out), "--format", "png,psd,svg"]
    source = ["--from", str(out / stage.after)] if stage.after else []
    return [stage.verb, *source, "--preset", preset, "--out", str(out / stage.name)]


def run(module: str, words: list[str]) -> subprocess.CompletedProcess[str]:
    """Run one command on one thread. Models this small gain more from a core each than from sharing all cores."""
    settings = {"OMP_NUM_THREADS": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # JAX must leave room on a GPU.
    command = [sys.executable, "-m", module, *words]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, errors="replace")


def write_page(out: Path, status: dict[str, str], is_last: bool) -> Path:
    """Write the report on the stages that have finished, and return its path."""
    finished = [name for name in status if status[name] == "finished"]
    sections: dict[str, Any] = {}
    if len(finished) < len(status):
        heading = "The demo has stopped; the same command continues it" if is_last else "The demo is running"
        sections[heading] = [status]
    if "poster" in finished:
        with Picture.open(out / "poster" / "contact_sheet.png") as sheet:
            sections["A poster, split without boxes"] = Image(np.asarray(sheet))
    runs = [out / name for name in finished if name != "poster"]
    refresh = None if is_last else REFRESH_SECONDS
    return write_report(runs, out / "report.html", title="The trainkeel demo", sections=sections, refresh=refresh)


def next_stage(status: dict[str, str]) -> Stage | None:
    """Return the first waiting stage that can start."""
    waiting = [stage for stage in STAGES if status[stage.name] == "waiting"]
    ready = [stage for stage in waiting if stage.after is None or status[stage.after] == "finished"]
    return min(ready, key=lambda stage: STARTING_ORDER.index(stage.name), default=None)


def run_stages(out: Path, preset: str, workers: int, status: dict[str, str]) -> None:
    """Run the stages side by side, and keep `status` and the page up to date. A failure does not end the others."""
    began = time.monotonic()
    running: dict[Future[subprocess.CompletedProcess[str]], str] = {}
    with ThreadPoolExecutor(workers) as pool:
        while True:
            while len(running) < workers and (stage := next_stage(status)):
                words = arguments(stage, out, preset)
                print("$", stage.module.replace("_", "-"), *words, file=sys.stderr)
                running[pool.submit(run, stage.module, words)] = stage.name
                status[stage.name] = "running"
            if not running:
                return
            write_page(out, status, is_last=False)
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                name, done = running.pop(future), future.result()
                status[name] = "failed" if done.returncode else "finished"
                if done.returncode:
                    print(done.stderr, end="", file=sys.stderr)
                print(f"{name} {status[name]} at {time.monotonic() - began:.0f} s", file=sys.stderr)


def main() -> int:
    workers = min(usable_cores(), MAX_WORKERS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/demo"))
    parser.add_argument("--preset", default="demo")
    parser.add_argument("--fresh", action="store_true", help="start again, and do not continue an earlier demo")
    parser.add_argument("--workers", type=int, default=workers, help="how many commands run at once")
    args = parser.parse_args()
    if args.workers < 1:
        parser.error("--workers must be at least 1")
    if args.fresh:
        for stage in STAGES:
            if (args.out / stage.name / "metrics.jsonl").exists():  # Only a run folder is ours to delete.
                shutil.rmtree(args.out / stage.name)
    status = {stage.name: "waiting" for stage in STAGES}
    page = write_page(args.out, status, is_last=False).absolute()
    print(f"Open {page} now; it fills as the demo runs.", file=sys.stderr)
    try:
        run_stages(args.out, args.preset, args.workers, status)
    except KeyboardInterrupt:  # The terminal has told the running commands too, and they have saved.
        status |= {name: "stopped" for name in status if status[name] == "running"}
        return 130
    finally:
        write_page(args.out, status, is_last=True)
    if status["poster"] == "finished":
        print(f"Drag the poster's layers about in {(args.out / 'poster' / 'index.html').absolute()}", file=sys.stderr)
    print(page)
    return int("failed" in status.values())


if __name__ == "__main__":
    sys.exit(main())
