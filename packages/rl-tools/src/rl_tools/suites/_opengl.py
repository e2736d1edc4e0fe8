"""Choosing how MuJoCo draws, which it settles once per process, on import."""

import os
import subprocess
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from trainkeel.errors import UserError, import_extra

BACKENDS = ("egl", "osmesa", "glfw")  # EGL first: it is the one that uses a GPU without a display.
PROBE = "import mujoco as m; m.GLContext(8, 8).make_current()"
PROBE_SECONDS = 120


def prepare_mujoco(package: str, extra: str, *, draws: bool) -> None:
    """Call before importing `package`. Sets MUJOCO_GL, unless it is set, and refuses to draw if nothing can."""
    for name in (package, "mujoco"):
        if find_spec(name) is None:
            import_extra(name, "rl-tools", extra)
    if sys.platform == "linux":  # Elsewhere MuJoCo's default works.
        # Chosen even if this environment never draws: a later one, for a video, could not change it.
        if not (backend := os.environ.get("MUJOCO_GL")):
            backend = os.environ["MUJOCO_GL"] = next(filter(_works, BACKENDS), "disable")
        if draws and not _works(backend):
            raise UserError(
                f"MuJoCo cannot draw with MUJOCO_GL={backend}; install EGL or OSMesa (Debian: libegl1 or libosmesa6), "
                "and unset MUJOCO_GL or set it to egl or osmesa"
            )
        # Mesa and triton each bring an LLVM. If Mesa's loads first, torch's first optimizer ends in a segfault.
        if backend != "disable" and find_spec("triton"):
            import_module("triton")


@cache
def _works(backend: str) -> bool:
    """Tried in another process: a failed attempt leaves PyOpenGL bound to that backend, and may crash."""
    command, environment = [sys.executable, "-P", "-c", PROBE], os.environ | {"MUJOCO_GL": backend}
    try:
        return subprocess.run(command, env=environment, capture_output=True, timeout=PROBE_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        return False
