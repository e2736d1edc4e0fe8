"""How long training stands still for a checkpoint of 1 GB."""

import itertools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from tools.bench.harness import PEERS, Elapsed, Row, added_megabytes, device, race, spread, timed
from trainkeel.checkpoints.manager import Checkpoints


def checkpoint_stall() -> list[Row]:
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(20))).to(device())  # With Adam's moments, 1.007 GB.
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2048, device=device())).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    steps = itertools.count(1)
    background: list[float] = []
    accelerator = Accelerator()
    accelerator.prepare(model, optimizer)
    PEERS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=PEERS) as name:  # The usual temporary folder may be held in memory.
        folder = Path(name, "ours")
        folder.mkdir()
        checkpoints = Checkpoints(folder, keep=1)
        state: dict[str, Any] = {"model": model, "optimizer": optimizer}

        def ours() -> Elapsed:
            blocked = timed(lambda: checkpoints.save(next(steps), state, background=True))
            background.append(timed(checkpoints.wait))
            return Elapsed(blocked)

        def theirs() -> Elapsed:
            blocked = timed(lambda: accelerator.save_state(str(Path(name, "theirs"))))
            shutil.rmtree(Path(name, "theirs"))
            os.sync()  # Otherwise its unflushed data would slow our next save.
            return Elapsed(blocked)

        first: list[float] = []
        megabytes = added_megabytes(lambda: first.append(ours()))  # The first save makes the buffers that are kept.
        row = {"case": "1 GB", "peer": "`accelerator.save_state`", **race(ours, theirs), "target": 2}
    row |= {"ours, MB": megabytes, "first save, s": float(first[0]), "in the background, s": spread(background[1:])}
    return [row]
