"""Workers that die, on two torchrun nodes and without a launcher."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.common import test_ranks
from tests.processes import ENV, free_port, outcome, python, saved_step, start

pytestmark = pytest.mark.slow


def die_once(folder):
    if not (folder / "died").exists():
        (folder / "died").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def end(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on to its workers.


@pytest.mark.parametrize("backend", ["c10d", "static"])
def test_two_nodes_train_together_and_continue_when_a_worker_is_killed(tmp_path, backend):
    options = ["--nnodes=2", "--nproc-per-node=1", "--max-restarts=3", "--local-addr=127.0.0.1"]
    options += [f"--rdzv-backend={backend}", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    with ExitStack() as stack:
        nodes = []
        for node in range(2):
            command = python("-m", "torch.distributed.run", *options, f"--node-rank={node}", __file__, tmp_path)
            nodes.append(stack.enter_context(start(command)))
            stack.callback(end, nodes[-1])
        said = [node.communicate(timeout=240)[1].decode() for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], said
    assert (tmp_path / "died").exists() and outcome(tmp_path / "killed") == outcome(tmp_path / "straight")


def test_an_error_on_one_rank_ends_the_others_with_no_launcher_to_stop_them(tmp_path):
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            env, command = ENV | group | {"RANK": rank, "LOCAL_RANK": rank}, python(__file__, tmp_path, "crash")
            ranks.append(stack.enter_context(subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)))
            stack.callback(ranks[-1].kill)
        assert "ZeroDivisionError" in ranks[1].communicate(timeout=240)[1]
        ranks[0].communicate(timeout=60)
    assert [rank.returncode for rank in ranks] == [1, 1] and saved_step(tmp_path / "crashed") == 5


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if "crash" in sys.argv:
        test_ranks.train(folder / "crashed", trouble=lambda: 1 / 0)
    test_ranks.train(folder / "killed", trouble=lambda: die_once(folder))
    test_ranks.train(folder / "straight")
