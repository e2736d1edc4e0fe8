"""Choosing MuJoCo's OpenGL backend, which MuJoCo fixes once per process, when it is imported."""

import os
import subprocess
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from trainkeel.errors import UserError, import_extra

BACKENDS = ("egl", "osmesa", "glfw")  # EGL comes first because it uses a GPU without a display.
PROBE = "import mujoco as m; m.GLContext(8, 8).make_current()"
PROBE_SECONDS = 120


def prepare_mujoco(package: str, extra: str, *, draws: bool) -> None:
    """Set MUJOCO_GL, unless it is set already. Call this before importing `package`.

    Raises:
        UserError: If the extra is not installed, or if `draws` is true and the backend does not work.
    """
    for name in (package, "mujoco"):
        if find_spec(name) is None:
            import_extra(name, "rl-tools", extra)
    if sys.platform == "linux":  # Elsewhere MuJoCo's default works.
        # A backend is chosen even if this environment never draws, since a later one could not change it.
        backend = os.environ.get("MUJOCO_GL") or next(filter(_works, BACKENDS), "disable")
        os.environ["MUJOCO_GL"] = backend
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
    """Try a backend in another process, because a failed attempt leaves PyOpenGL bound to it, and may crash."""
    command, environment = [sys.executable, "-P", "-c", PROBE], os.environ | {"MUJOCO_GL": backend}
    try:
        return subprocess.run(command, env=environment, capture_output=True, timeout=PROBE_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        return False
