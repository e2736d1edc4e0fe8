"""Timing two sides in turns, measuring memory, and fetching peers."""

import ctypes
import gc
import multiprocessing
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch

from trainkeel.torch import Runtime

Row = dict[str, Any]
Work = Callable[[], object]
Setup = Callable[[], Work]  # Builds its inputs, and returns the work to measure.
PEERS = Path(__file__).parents[2] / ".bench"
REPEATS = 5


class Elapsed(float):
    """Seconds that a piece of work returns, if only a part of its call is to count."""


@cache
def device() -> torch.device:
    """Where a run would train. Asking also sets up the allocator as a run does, for both sides of a race."""
    return Runtime().device


def machine() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    parts = [found[1] if found else platform.processor(), f"{torch.get_num_threads()} of {os.cpu_count()} cores"]
    if device().type != "cpu":
        parts.insert(0, torch.cuda.get_device_name(device()) if device().type == "cuda" else device().type)
    return ", ".join([*parts, f"Python {platform.python_version()}", f"torch {torch.__version__.partition('+')[0]}"])


def fetch_peer(name: str, *requirements: str) -> Path:
    """A folder that holds exactly these packages. The rest comes from this environment."""
    folder = PEERS / name
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder)]
        subprocess.run([*pip, *requirements], check=True)
    return folder


def use_peer(name: str, *requirements: str) -> None:
    """Make a peer importable in this process."""
    sys.path.append(str(fetch_peer(name, *requirements)))


def clock() -> float:
    """Seconds, once the device has done all that it was given."""
    if device().type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def timed(work: Work) -> float:
    began = clock()
    result = work()
    return float(result) if isinstance(result, Elapsed) else clock() - began


def in_turns(*works: Work, repeats: int = REPEATS) -> list[list[float]]:
    """The seconds of each, after a round of warm-up. A machine's speed drifts, so only neighbours in time compare."""
    rounds = [[timed(work) for work in works] for _ in range(repeats + 1)]
    return [list(seconds) for seconds in zip(*rounds[1:], strict=True)]


def compare(ours: Sequence[float], theirs: Sequence[float]) -> Row:
    """The ratio is the median of those of the turns, and above 1 where we are ahead."""
    ratio = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
    return {"ours, s": spread(ours), "peer, s": spread(theirs), "ratio": ratio}


def race(ours: Work, theirs: Work, repeats: int = REPEATS, scale: float = 1, per: int = 1) -> Row:
    """Time and peak memory of both sides.

    Args:
        scale: Multiplies the peer's time, if it did a slice.
        per: How often a call repeats its work; times are for once.
    """
    a, b = in_turns(ours, theirs, repeats=repeats)
    memory = {"ours, MB": added_megabytes(ours), "peer, MB": added_megabytes(theirs)}
    return compare([seconds / per for seconds in a], [seconds * scale / per for seconds in b]) | memory


def spread(values: Sequence[float], digits: int = 3) -> str:
    """The median and the range."""
    median = f"{statistics.median(values):.{digits}g}"
    return f"{median} ({min(values):.{digits}g} to {max(values):.{digits}g})" if len(values) > 1 else median


def added_megabytes(work: Work) -> int | None:
    """The most that one call adds to the memory in use: a CUDA device's, or else this process's, on Linux."""
    gc.collect()
    if device().type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return round((torch.cuda.max_memory_allocated() - before) / 1e6)
    if platform.libc_ver()[0] != "glibc":
        return None
    ctypes.CDLL(None).malloc_trim(0)  # Else the work would reuse pages that earlier calls left resident.
    return round(_resident_peak(work))


def peak_megabytes(setup: Setup) -> float | None:
    """What the work adds to the resident memory of a new process, at most. Linux only."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_first_peak, setup).result() if sys.platform == "linux" else None


def _first_peak(setup: Setup) -> float:
    return _resident_peak(setup())


def _resident_peak(work: Work) -> float:
    def status(key: str) -> float:
        return float(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) * 1024 / 1e6

    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    before = status("VmRSS")
    work()
    return max(status("VmHWM") - before, 0)
