"""Finds the notebook's kernel, without importing IPython."""

import multiprocessing
import sys
from typing import Any


def notebook_shell() -> Any:
    """Return the IPython shell if this process is a notebook's kernel, and None in a script or a terminal."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    # A forked worker inherits the shell, but not the connection to the notebook.
    return shell if hasattr(shell, "kernel") and multiprocessing.parent_process() is None else None
