"""A text log and a TensorBoard writer that only rank 0 uses."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainkeel.io import PathLike


class Logger:
    """Writes to standard output and to log.txt in the folder `save`. It leaves the `logging` module alone."""

    def __init__(self, rank: int, save: PathLike) -> None:
        self.rank, self.path, self.start_time = rank, Path(save) / "log.txt", time.time()
        if rank == 0:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()

    def info(self, string: object, *args: Any) -> None:
        """`string % args`, after the time of day and the time since the logger was made."""
        if self.rank != 0:
            return
        minutes, seconds = divmod(int(time.time() - self.start_time), 60)
        elapsed = f"(Elapsed: {minutes // 60:02d}:{minutes % 60:02d}:{seconds:02d})"
        line = f"{time.strftime('%m/%d %H:%M:%S')} {elapsed} {str(string) % args if args else string}"
        print(line, flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")


class Writer:
    """torch's `SummaryWriter` on rank 0, and nothing on the others."""

    def __init__(self, rank: int, save: PathLike) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.rank, self.writer = rank, SummaryWriter(str(save), flush_secs=20) if rank == 0 else None

    def _call(self, name: str, *args: Any, **kwargs: Any) -> None:
        if self.writer is not None:
            getattr(self.writer, name)(*args, **kwargs)

    def add_scalar(self, *args: Any, **kwargs: Any) -> None:
        self._call("add_scalar", *args, **kwargs)

    def add_image(self, *args: Any, **kwargs: Any) -> None:
        self._call("add_image", *args, **kwargs)

    def add_figure(self, *args: Any, **kwargs: Any) -> None:
        self._call("add_figure", *args, **kwargs)

    def add_histogram(self, *args: Any, **kwargs: Any) -> None:
        self._call("add_histogram", *args, **kwargs)

    def add_histogram_if(self, write: bool, *args: Any, **kwargs: Any) -> None:
        if write:
            self.add_histogram(*args, **kwargs)

    def close(self) -> None:
        self._call("close")


def common_init(rank: int, seed: int, save_dir: PathLike) -> tuple[Logger, Writer]:
    """Seed torch and NumPy with rank + seed, let cuDNN time its kernels, and open both logs."""
    torch.manual_seed(rank + seed)
    np.random.seed(rank + seed)
    torch.backends.cudnn.benchmark = True
    return Logger(rank, save_dir), Writer(rank, save_dir)
