import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tokenizer_train.original.helpers import two_ranks


@pytest.mark.slow
def test_the_helpers_on_two_processes():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    command = [*launcher, "--nproc-per-node", "2", two_ranks.__file__]
    with subprocess.Popen(command, env=os.environ | loopback, stderr=subprocess.PIPE, text=True) as job:
        try:
            _, errors = job.communicate(timeout=180)
        finally:
            job.terminate()  # torchrun passes this on; a kill would leave its workers running.
    assert job.returncode == 0, errors
    for rank in 0, 1:
        assert Path(f"passed-{rank}").read_text().split() == [check.__name__ for check in two_ranks.CHECKS]
