"""Whether processes that the product started have ended."""

import subprocess
import time


def wait_until_gone(pids):
    """A zombie counts as gone: it runs no more, and reaping it is up to the system."""
    assert pids
    deadline = time.monotonic() + 120
    listing = ["ps", "-o", "stat=", "-p", ",".join(map(str, pids))]
    while running := [s for s in subprocess.run(listing, capture_output=True, text=True).stdout.split() if s[0] != "Z"]:
        assert time.monotonic() < deadline, f"{len(running)} of {pids} still run"
        time.sleep(0.1)


def hung_processes(folder):
    """The processes that have named themselves in files `hung_PID_PID`."""
    return [int(pid) for path in folder.glob("hung_*") for pid in path.name.split("_")[1:]]
