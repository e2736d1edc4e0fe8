"""Describes the machine and its software for a bug report, without the names of hosts, users or folders."""

import platform
import re
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from trainkeel.training.workers import usable_cores

DRIVER_SECONDS = 5


def describe_system(libraries: Iterable[str], threads: str) -> dict[str, str]:
    """Return the header's lines by their titles, with the versions of those `libraries` that have one."""
    versions = {name: _version(name) for name in sorted({"numpy", *libraries})}
    return {
        "trainkeel": _version("trainkeel-common") or "not installed; found on the import path",
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "libraries": ", ".join(f"{name} {version}" for name, version in versions.items() if version),
        "cpu": f"{_processor()}; cores: {usable_cores()}; threads for each package: {threads}",
        "driver": _nvidia_driver(),
    }


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()


def _nvidia_driver() -> str:
    """Ask the driver itself, which also shows a GPU that a framework's build cannot use."""
    command = ["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=DRIVER_SECONDS)
    except OSError:
        return "no nvidia-smi"
    except subprocess.TimeoutExpired:
        return "nvidia-smi does not answer"
    gpus = done.stdout.strip().splitlines()
    if done.returncode or not gpus:
        return f"nvidia-smi fails with exit status {done.returncode}"
    return "NVIDIA " + "; ".join(f"{gpu} ({gpus.count(gpu)} of them)" for gpu in dict.fromkeys(gpus))
