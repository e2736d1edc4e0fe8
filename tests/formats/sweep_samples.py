"""Small samples of a grid and of a search, without their run folders, which have samples of their own.

`python -m tests.formats.sweep_samples tests/data/formats/sweep-vN.zip` freezes a new set.
"""

import json
import os
import shutil
from pathlib import Path

from tests.common.sweeps.toy import NAME
from tests.formats.freezing import freeze
from tests.processes import ROOT
from trainkeel import sweep

SWEEPS = {
    "grid": {"vary": {"lr": [0.01, 2]}, "seeds": 2},
    "search": {"vary": {"lr": "1e-4..1:log", "width": [4, 8]}, "search": 5, "parallel": 1},
}


def write():
    """Into the current folder."""
    os.environ["PYTHONPATH"] = str(ROOT)
    results = {name: sweep(NAME, name, **options) for name, options in SWEEPS.items()}
    Path("results.json").write_text(json.dumps(results))
    for name in SWEEPS:
        Path(name, "report.html").unlink()
        for folder in Path(name).glob("trial-*"):
            shutil.rmtree(folder)


if __name__ == "__main__":
    freeze(write)
