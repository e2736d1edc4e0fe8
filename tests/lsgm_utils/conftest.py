import pytest

import lsgm_utils as lsgm
from lsgm_utils.__main__ import main as command_line


@pytest.fixture
def main():
    return command_line


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """A folder with the finished runs `vae` and `prior` of the preset tiny. Tests must not change them."""
    folder = tmp_path_factory.mktemp("runs")
    lsgm.train(folder / "vae", preset="tiny")
    lsgm.train_prior(folder / "vae", folder / "prior")
    return folder


@pytest.fixture
def no_report(monkeypatch):
    """Skip the report, because drawing its curves takes longer than a short run does."""
    monkeypatch.setattr("trainkeel.training.loop.write_report", lambda folders: None)
