"""Timing two sides in turns, measuring memory, and fetching peers."""

import ctypes
import gc
import multiprocessing
import os
import platform
import re
import shutil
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
RUNS = Path("runs/bench")  # The quality benchmarks leave their runs here.
REPEATS = 5


class Elapsed(float):
    """A duration in seconds. Work returns one when only a part of its call should be timed."""


@cache
def device() -> torch.device:
    """Return the device that a run would train on."""
    return Runtime().device


def machine() -> str:
    """Describe the hardware and the versions, for the line below a table."""
    info = Path("/proc/cpuinfo")
    cpu = dict(re.findall(r"^(.*?)\s*: (.*)$", info.read_text(), re.MULTILINE)) if info.exists() else {}
    name = cpu.get("model name", platform.processor())
    if "cpu family" in cpu:  # A virtual machine often hides the product's name, but not these numbers.
        name += f" (family {cpu['cpu family']}, model {cpu['model']}, {torch.backends.cpu.get_cpu_capability()})"
    parts = [name, f"{torch.get_num_threads()} of {os.cpu_count()} cores"]
    if device().type != "cpu":
        parts.insert(0, torch.cuda.get_device_name(device()) if device().type == "cuda" else device().type)
    return ", ".join([*parts, f"Python {platform.python_version()}", f"torch {torch.__version__.partition('+')[0]}"])


def fetch_peer(name: str, *requirements: str) -> Path:
    """Install these packages, without their dependencies, into a folder of their own, and return it."""
    folder = PEERS / name
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder)]
        subprocess.run([*pip, *requirements], check=True)
    return folder


def use_peer(name: str, *requirements: str) -> None:
    """Make a peer importable in this process."""
    sys.path.append(str(fetch_peer(name, *requirements)))


def clock() -> float:
    """Wait until the device is idle, and return the time in seconds."""
    if device().type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def timed(work: Work) -> float:
    """Return the seconds that one call takes."""
    began = clock()
    result = work()
    return float(result) if isinstance(result, Elapsed) else clock() - began


def in_turns(*works: Work, repeats: int = REPEATS) -> list[list[float]]:
    """Time the works alternately after one round of warm-up, and return a list of seconds for each.

    A machine's speed drifts, so only measurements that are close in time can be compared.
    """
    rounds = [[timed(work) for work in works] for _ in range(repeats + 1)]
    return [list(seconds) for seconds in zip(*rounds[1:], strict=True)]


def compare(ours: Sequence[float], theirs: Sequence[float]) -> Row:
    """Summarise two sides' times. The ratio is the median over the rounds, and above 1 if ours is faster."""
    ratio = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
    return {"ours, s": spread(ours), "peer, s": spread(theirs), "ratio": ratio}


def race(ours: Work, theirs: Work, repeats: int = REPEATS, scale: float = 1, per: int = 1) -> Row:
    """Measure the time and the peak memory of both sides.

    Args:
        ours: Our side's work.
        theirs: The peer's work.
        repeats: The number of timed rounds.
        scale: A factor on the peer's time, for a peer that does only a part of the work.
        per: How often one call repeats the work. The reported times are for a single repetition.
    """
    a, b = in_turns(ours, theirs, repeats=repeats)
    memory = {"ours, MB": added_megabytes(ours), "peer, MB": added_megabytes(theirs)}
    return compare([seconds / per for seconds in a], [seconds * scale / per for seconds in b]) | memory


def spread(values: Sequence[float], digits: int = 3) -> str:
    """Format the median and the range."""
    median = f"{statistics.median(values):.{digits}g}"
    return f"{median} ({min(values):.{digits}g} to {max(values):.{digits}g})" if len(values) > 1 else median


def train_afresh(package: str, out: Path, *arguments: object) -> Row:
    """Run a package's training command into an emptied folder, and return its minutes from start to exit."""
    shutil.rmtree(out, ignore_errors=True)
    command = [sys.executable, "-m", package, *map(str, arguments), "--out", str(out)]
    began = os.times()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    end = os.times()
    cpu_seconds = end.children_user + end.children_system - began.children_user - began.children_system
    return {"minutes": (end.elapsed - began.elapsed) / 60, "CPU minutes": cpu_seconds / 60}


def added_megabytes(work: Work) -> int | None:
    """Return the peak memory that one call adds on the CUDA device, or else in this process (Linux only)."""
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
    """Return the peak resident memory that the work adds in a new process (Linux only)."""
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
