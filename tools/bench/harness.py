"""Timing two sides in turns, measuring memory, and fetching peers."""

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
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Setup = Callable[[], Callable[[], object]]  # Builds its inputs, and returns the work to measure.
PEERS = Path(__file__).parents[2] / ".bench"


def machine() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{found[1] if found else platform.processor()}, {os.cpu_count()} cores, Python {platform.python_version()}"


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


def race(ours: Callable[[], object], theirs: Callable[[], object], repeats: int = 5, scale: float = 1) -> Row:
    """Seconds of both sides after a warm-up, taken in turns. `scale` multiplies the peer's, if it did a slice."""
    times: tuple[list[float], list[float]] = [], []
    for _ in range(repeats + 1):
        for work, seconds, factor in zip((ours, theirs), times, (1, scale), strict=True):
            began = time.perf_counter()
            work()
            seconds.append((time.perf_counter() - began) * factor)
    a, b = (seconds[1:] for seconds in times)
    return {"ours, s": spread(a), "peer, s": spread(b), "ratio": statistics.median(b) / statistics.median(a)}


def spread(values: Sequence[float], digits: int = 3) -> str:
    """The median and the range."""
    return f"{statistics.median(values):.{digits}g} ({min(values):.{digits}g} to {max(values):.{digits}g})"


def peak_megabytes(setup: Setup) -> float | None:
    """What the work adds to the resident memory of a new process, at most. Linux only."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak, setup).result() if sys.platform == "linux" else None


def _peak(setup: Setup) -> float:
    def status(key: str) -> float:
        return float(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) * 1024 / 1e6

    work = setup()
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def markdown(rows: Sequence[Row]) -> str:
    def cell(value: Any) -> str:
        return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)

    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(key)) for key in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
