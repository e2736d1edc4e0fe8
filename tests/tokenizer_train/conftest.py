import json

import pytest

import tokenizer_train as tt
from tokenizer_train.__main__ import main


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """Finished runs of both stages, to read only: 2d, 2d-prior, prologue and prologue-prior."""
    folder = tmp_path_factory.mktemp("runs")
    for name, preset in {"2d": "tiny", "prologue": "tiny-prologue"}.items():
        tt.train(folder / name, preset=preset)
        tt.train_prior(folder / name, folder / f"{name}-prior")
    return folder


@pytest.fixture
def command(capsys):
    """Run the command line here; returns what it printed, parsed if that is JSON."""

    def call(*words):
        capsys.readouterr()
        status, (out, error) = main([str(word) for word in words]), capsys.readouterr()
        assert status == 0, error
        return json.loads(out) if out.startswith("{") else out

    return call


@pytest.fixture
def refused(capsys):
    """Run the command line here, see it exit with 2 and one line, and return that line."""

    def call(*words):
        capsys.readouterr()
        status, (out, error) = main([str(word) for word in words]), capsys.readouterr()
        assert (status, out, error.count("\n")) == (2, "", 1), error
        return error

    return call
