import pytest

import rl_tools
import rl_tools.__main__


@pytest.fixture
def main():
    return rl_tools.__main__.main


@pytest.fixture(scope="session")
def cartpole(tmp_path_factory):
    """A finished run, to read only."""
    out = tmp_path_factory.mktemp("runs") / "cartpole"
    rl_tools.train(out, preset="tiny", overrides=["run.eval_every=20"])
    return out


@pytest.fixture
def train(tmp_path):
    """Train the tiny preset into a folder of the test's, without the slow pictures; returns the folder."""

    def call(*overrides, name="run", **arguments):
        rl_tools.train(tmp_path / name, preset="tiny", overrides=["eval.open_loop=0", *overrides], **arguments)
        return tmp_path / name

    call.folder = tmp_path / "run"
    return call


@pytest.fixture(autouse=True)
def _no_report(request, monkeypatch):
    """Drawing a report takes longer than training a tiny agent."""
    if "report" not in request.node.name:
        monkeypatch.setattr("trainkeel.training.loop.write_report", lambda folders: None)
