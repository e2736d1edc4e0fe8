import pytest

import tokenizer_train as tt
from tokenizer_train import __main__


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """Finished runs of both stages, to read only: 2d, 2d-prior, prologue and prologue-prior."""
    folder = tmp_path_factory.mktemp("runs")
    for name, preset in {"2d": "tiny", "prologue": "tiny-prologue"}.items():
        tt.train(folder / name, preset=preset)
        tt.train_prior(folder / name, folder / f"{name}-prior")
    return folder


@pytest.fixture(autouse=True)
def _without_reports(monkeypatch):
    """Skip the report, which takes longer than a short run. `runs` is set up earlier, so its runs do have reports."""
    monkeypatch.setattr("trainkeel.training.loop.write_report", lambda folders: None)


@pytest.fixture
def main():
    return __main__.main
