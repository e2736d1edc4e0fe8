import shutil
from pathlib import Path

import pytest

from trainkeel import __main__ as trainkeel_main
from trainkeel.doctor.plan import PLAN


@pytest.fixture
def main():
    return trainkeel_main.main


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a copy of the toy package on the import path, under a name and with a plan."""
    root = tmp_path / "private folder"
    root.mkdir()
    monkeypatch.syspath_prepend(root)

    def write(name, plan):
        (root / name).mkdir()
        (root / name / "__init__.py").touch()
        shutil.copy(Path(__file__).with_name("toy.py"), root / name / "__main__.py")
        (root / name / PLAN).write_text(plan)
        return root

    return write
