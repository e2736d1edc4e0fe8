"""A text log and a TensorBoard writer, both of which write only on rank 0."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainkeel.io import PathLike


class Logger:
    """Writes messages to standard output and to log.txt. It does not touch the `logging` module.

    Args:
        rank: This process's rank. Only rank 0 writes.
        save: The folder of log.txt.
    """

    def __init__(self, rank: int, save: PathLike) -> None:
        self.rank, self.path, self.start_time = rank, Path(save) / "log.txt", time.time()
        if rank == 0:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()

    def info(self, string: object, *args: Any) -> None:
        """Write one message, after the time of day and the time since the logger was created.

        Args:
            string: The message, or its `%` format.
            *args: The values for that format.
        """
        if self.rank != 0:
            return
        minutes, seconds = divmod(int(time.time() - self.start_time), 60)
        elapsed = f"(Elapsed: {minutes // 60:02d}:{minutes % 60:02d}:{seconds:02d})"
        line = f"{time.strftime('%m/%d %H:%M:%S')} {elapsed} {str(string) % args if args else string}"
        print(line, flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")


class Writer:
    """Passes calls on to torch's `SummaryWriter`.

    Args:
        rank: This process's rank. On any rank but 0, the methods do nothing.
        save: The folder of the event file.
    """

    def __init__(self, rank: int, save: PathLike) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.rank = rank
        self.writer = SummaryWriter(str(save), flush_secs=20) if rank == 0 else None

    def _call(self, name: str, *args: Any, **kwargs: Any) -> None:
        if self.writer is not None:
            getattr(self.writer, name)(*args, **kwargs)

    def add_scalar(self, *args: Any, **kwargs: Any) -> None:
        """Log a number.

        Args:
            *args: The positional arguments of `SummaryWriter.add_scalar`.
            **kwargs: Its keyword arguments.
        """
        self._call("add_scalar", *args, **kwargs)

    def add_image(self, *args: Any, **kwargs: Any) -> None:
        """Log an image.

        Args:
            *args: The positional arguments of `SummaryWriter.add_image`.
            **kwargs: Its keyword arguments.
        """
        self._call("add_image", *args, **kwargs)

    def add_figure(self, *args: Any, **kwargs: Any) -> None:
        """Log a matplotlib figure.

        Args:
            *args: The positional arguments of `SummaryWriter.add_figure`.
            **kwargs: Its keyword arguments.
        """
        self._call("add_figure", *args, **kwargs)

    def add_histogram(self, *args: Any, **kwargs: Any) -> None:
        """Log a histogram.

        Args:
            *args: The positional arguments of `SummaryWriter.add_histogram`.
            **kwargs: Its keyword arguments.
        """
        self._call("add_histogram", *args, **kwargs)

    def add_histogram_if(self, write: bool, *args: Any, **kwargs: Any) -> None:
        """Log a histogram if a condition holds.

        Args:
            write: The condition.
            *args: The positional arguments of `SummaryWriter.add_histogram`.
            **kwargs: Its keyword arguments.
        """
        if write:
            self.add_histogram(*args, **kwargs)

    def close(self) -> None:
        """Flush and close the event file."""
        self._call("close")


def common_init(rank: int, seed: int, save_dir: PathLike) -> tuple[Logger, Writer]:
    """Seed torch and NumPy, turn on cuDNN's benchmark mode, and open both logs.

    Args:
        rank: This process's rank.
        seed: The seed, to which the rank is added.
        save_dir: The folder of the logs.

    Returns:
        The text logger and the TensorBoard writer.
    """
    torch.manual_seed(rank + seed)
    np.random.seed(rank + seed)
    torch.backends.cudnn.benchmark = True
    return Logger(rank, save_dir), Writer(rank, save_dir)
