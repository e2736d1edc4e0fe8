"""How long whole commands take, against their budgets."""

import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from tools.bench.harness import Row, in_turns, spread, timed

PACKAGES = ("tokenizer_train", "lsgm_utils", "mdn_jax", "rl_tools", "layered_flux")


def _python(*words: str) -> None:
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])


def _against(case: str, seconds: list[float], budget: int) -> Row:
    ratio = budget / statistics.median(seconds)
    return {"case": case, "peer": f"a budget of {budget} s", "ours, s": spread(seconds), "ratio": ratio, "target": 1}


def help_time() -> list[Row]:
    times = in_turns(*(partial(_python, "-m", package, "--help") for package in PACKAGES))
    return [_against(f"`{name.replace('_', '-')} --help`", x, 1) for name, x in zip(PACKAGES, times, strict=True)]


def demo_time() -> list[Row]:
    with tempfile.TemporaryDirectory() as out:
        seconds = timed(partial(_python, str(Path(__file__).parents[1] / "demo.py"), "--out", out))
    return [_against("`tools/hatch run demo`, once", [seconds], 360)]
