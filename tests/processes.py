"""Real processes for the tests: starting them, killing them, and comparing what they leave."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from trainkeel import read_metrics

ROOT = Path(__file__).parent.parent
ENV = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}


def python(*args, ranks=1):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [sys.executable, *(launcher if ranks > 1 else []), *map(str, args)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def accelerate(*args, ranks):
    """Its launcher for several processes; without a GPU they run on the CPU."""
    options = ["--multi_gpu", f"--num_processes={ranks}", f"--main_process_port={free_port()}"]
    return python("-m", "accelerate.commands.launch", *options, *args)


def run(command, status=0, env=ENV, **options):
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600, **options)
    assert status is None or done.returncode == status, done.stderr[-3000:]
    return done


def start(command):
    return subprocess.Popen(command, env=ENV, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True)


def saved_step(out):
    return max((int(path.name[5:]) for path in Path(out).glob("checkpoints/step_*")), default=0)


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.stderr.read().decode()[-2000:]
        assert time.monotonic() < deadline
        time.sleep(0.001)


def kill_during_saves(command, out, kills):
    """SIGKILL the command after it has saved, in turn while it writes a checkpoint and between two; then finish."""
    for kill in range(kills):
        before = saved_step(out)
        with start(command) as process:
            wait_until(lambda: saved_step(out) > before, process)  # noqa: B023
            if kill % 2:
                time.sleep(0.02)
            else:
                wait_until(lambda: any(Path(out).glob("checkpoints/.tmp-*")), process)
            os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode == -signal.SIGKILL
    run(command)


def outcome(out):
    """The logged values but for the clock's, and the checksums of the last checkpoint's state."""
    rows = [{key: value for key, value in row.items() if not key.startswith("time/")} for row in read_metrics(out)]
    manifest = json.loads((Path(out) / "checkpoints" / f"step_{saved_step(out):08d}" / "manifest.json").read_text())
    files = {name: digest for name, digest in manifest["sha256"].items() if name != "config.json"}
    assert rows and any(name.endswith((".safetensors", ".distcp")) for name in files)
    return rows, files
