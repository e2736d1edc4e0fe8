"""Environments that never answer, and evaluations that are cut short."""

import signal
from contextlib import nullcontext

import pytest

import rl_tools
from rl_tools.evaluation.episodes import episode_seeds
from tests.orphans import hung_processes, wait_until_gone
from tests.processes import outcome, python, saved_step, start, wait_until
from tests.rl_tools import worlds
from trainkeel import RunError, UserError


def hanging(folder, at=23):
    return ["env.id=tests.rl_tools.worlds:Hanging", f"env.kwargs.folder={folder}", f"env.kwargs.at={at}"]


@pytest.mark.slow
def test_a_step_that_overruns_the_limit_is_named_and_loses_nothing(train, tmp_path):
    keys = *hanging(tmp_path), "run.steps=15", "run.log_every=100"
    with pytest.raises(RunError, match=r"environment 0, 1 \(.*Hanging\) gave no answer in 4 seconds \(env.max_seconds"):
        train(*keys, "env.max_seconds=2")
    wait_until_gone(hung_processes(tmp_path))
    assert 0 < saved_step(train.folder) < 15
    assert outcome(train(*keys)) == outcome(train(*keys, name="straight"))


def test_a_limit_that_cannot_be_enforced_is_refused(train):
    with pytest.raises(UserError, match=r"env\.max_seconds needs the environment in a process"):
        train("env.max_seconds=1", env=worlds.Echo())


@pytest.mark.slow
def test_a_hung_worker_and_its_programs_end_with_a_killed_trainer(tmp_path):
    words = ["train", "--preset", "tiny", "--out", tmp_path / "run", *hanging(tmp_path, 0), "env.single=true"]
    with start(python("-m", "rl_tools", *words, "env.workers=1")) as process:
        wait_until(lambda: hung_processes(tmp_path), process)
        process.kill()
    wait_until_gone(hung_processes(tmp_path))


@pytest.mark.parametrize("stop", ["signal", "fault"])
def test_an_evaluation_that_is_cut_short_loses_nothing(train, stop):
    scored, stops = episode_seeds(rl_tools.train_config("tiny").eval, "validation"), [stop]

    class Stopping(worlds.Echo):
        def reset(self, *, seed=None, options=None):
            if seed in scored and stops:
                if stops.pop() == "fault":
                    raise OSError("the arm is stuck")
                signal.raise_signal(signal.SIGTERM)
                pytest.fail("the evaluation went on")
            return super().reset(seed=seed)

    keys = "run.steps=10", "run.eval_every=5"
    with pytest.raises(RunError, match=r"evaluation environment 0 .*stuck") if stop == "fault" else nullcontext():
        train(*keys, env=lambda: Stopping(ends=4))
    assert saved_step(train.folder) == 5
    resumed, straight = (train(*keys, env=lambda: Stopping(ends=4), name=name) for name in ("run", "straight"))
    assert outcome(resumed) == outcome(straight)
