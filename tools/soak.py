"""Kill each trainer again and again, and compare what it ends with to an undisturbed run. Linux only."""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from trainkeel import read_metrics

# A name, and the command that trains it. `{NAME}` stands for a short run of that one.
# Each batch size must divide over three ranks.
TRAINERS = {
    "tokenizer": "tokenizer_train train --preset tiny-prologue data.crop=random data.flip=true",
    "prior": "tokenizer_train train-prior --from {tokenizer}",
    "vae": "lsgm_utils train --preset tiny",
    "score-prior": "lsgm_utils train-prior --from {vae}",
    "layers": "layered_flux train --preset tiny",
    "lora": "layered_flux train --preset tiny-lora",
    "splitter": "layered_flux train --preset tiny-poster batch_size=3",
    "agent": "rl_tools train --preset tiny",
    "posterior": "mdn_jax train --preset tiny",
}
SHARDABLE, JAX = ("prior", "layers", "lora"), "posterior"


class RunFailedError(Exception):
    """A run ended by itself in a way that it should not have."""


def command(name: str, folder: Path, ranks: int = 1) -> list[str]:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    words = TRAINERS[name].split()
    for index, word in enumerate(words):
        if word.startswith("{"):
            words[index] = str(folder / word.strip("{}"))
            finish([*command(word.strip("{}"), folder), "--out", words[index], "run.steps=10"])
    return [sys.executable, *(launcher if ranks > 1 else []), "-m", *words]


def finish(words: list[str]) -> None:
    if (done := subprocess.run(words, capture_output=True, text=True)).returncode:
        raise RunFailedError(f"{' '.join(words)} failed:\n{done.stderr}")


def saved_step(out: Path) -> int:
    return max((int(path.name[5:]) for path in out.glob("checkpoints/step_*")), default=0)


def family(pid: int) -> list[int]:
    """Return a process and all its descendants. torchrun's workers have their own groups and would outlive it."""
    found = [pid]
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found += [member for child in listing.read_text().split() for member in family(int(child))]
    return found


def is_locked(out: Path) -> bool:
    """Return whether the run holds its lock, which it takes just before it verifies and loads its checkpoint."""
    return f":{(out / '.lock').stat().st_ino} " in Path("/proc/locks").read_text()


def kill_once(words: list[str], out: Path, moment: int, rng: random.Random) -> None:
    """Start a run and kill it: during its second save (moment 0), soon after its first (1), or as it loads (2)."""
    before, log = saved_step(out), out.with_suffix(".log")
    with log.open("w") as file, subprocess.Popen([*words, "--out", out], stdout=file, stderr=file) as process:

        def wait_until(condition: Callable[[], bool]) -> None:
            while not condition():
                if process.poll() is not None:
                    raise RunFailedError(f"{' '.join(words)} ended before it could be killed:\n{log.read_text()}")
                time.sleep(0.001)

        if moment == 2:
            wait_until(lambda: is_locked(out))
        else:
            wait_until(lambda: saved_step(out) > before)
        if moment == 0:
            wait_until(lambda: any(out.glob("checkpoints/.tmp-*")))
        else:
            time.sleep(rng.uniform(0, 0.05))
        for pid in family(process.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def outcome(out: Path) -> object:
    """Return the logged values and the last checkpoint's checksums, without anything that depends on the clock."""
    rows = [{key: value for key, value in row.items() if not key.startswith("time/")} for row in read_metrics(out)]
    files = json.loads((out / "checkpoints" / f"step_{saved_step(out):08d}" / "manifest.json").read_text())["sha256"]
    return rows, {name: digest for name, digest in files.items() if name != "config.json" and "/orbax/" not in name}


def soak(name: str, kills: int, ranks: int, strategy: str, seed: int) -> bool:
    with tempfile.TemporaryDirectory() as temporary:
        folder, rng = Path(temporary), random.Random(seed)
        keys = [f"run.steps={10 * kills + 20}", "run.save_every=3", "run.log_every=2", f"run.strategy={strategy}"]
        words = [*command(name, folder, ranks), *keys]
        for kill in range(kills):
            kill_once(words, folder / "killed", kill % 3, rng)
        for out in ("killed", "straight"):
            finish([*words, "--out", str(folder / out)])
        return outcome(folder / "killed") == outcome(folder / "straight")


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/hatch run soak", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all: {', '.join(TRAINERS)}")
    parser.add_argument("--kills", type=int, default=30, help="on one process; a third as many on three ranks")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=1, help="how many trainers are checked at once")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in TRAINERS]:
        parser.error(f"unknown trainer {unknown[0]}")
    os.environ.setdefault("OMP_NUM_THREADS", "1")

    def check(case: tuple[str, int, str]) -> bool:
        name, ranks, strategy = case
        kills = max(args.kills // ranks, 1)
        try:
            verdict = "identical" if soak(name, kills, ranks, strategy, args.seed) else "DIFFERENT"
        except RunFailedError as error:
            verdict = f"FAILED: {error}"
        print(f"{name}, {ranks} × {strategy}, {kills} kills: {verdict}", flush=True)
        return verdict == "identical"

    names = args.names or TRAINERS
    cases = [(name, 1, "ddp") for name in names]
    cases += [(name, 3, "ddp") for name in names if name != JAX]
    cases += [(name, 3, "fsdp") for name in names if name in SHARDABLE]
    with ThreadPoolExecutor(args.workers) as pool:
        return not all(list(pool.map(check, cases)))


if __name__ == "__main__":
    sys.exit(main())
