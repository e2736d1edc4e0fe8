"""Logging to metrics.jsonl, TensorBoard and media/."""

import itertools
import json
import numbers
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

from trainkeel.errors import UserError
from trainkeel.io.atomic import PathLike, atomic_file, clear_temporaries, refuse_url, sha256, to_json
from trainkeel.io.ownership import EVENTS, SUPERSEDED
from trainkeel.io.ownership import METRICS as METRICS
from trainkeel.logs.media import Histogram, Image, Video
from trainkeel.logs.tensorboard import EventFile


class MetricLogger:
    """Writes one row for each step to metrics.jsonl and TensorBoard, and pictures to media/. It is a context manager.

    Args:
        folder: The run folder.
        step: The last step whose logs are kept. Rows and pictures of later steps move to a new folder `superseded/N`.

    Raises:
        UserError: If the folder holds another tool's metrics.jsonl.

    Example:
        >>> with MetricLogger("run") as logger:
        ...     logger.log(1, {"loss": 0.5})
        >>> read_metrics("run")
        [{'step': 1, 'loss': 0.5}]
    """

    def __init__(self, folder: PathLike, step: int = 0) -> None:
        self.folder, self._step = Path(refuse_url(folder)), step
        self._row: dict[str, float] = {}
        rows = self.folder / METRICS
        size = rows.stat().st_size if rows.exists() else 0
        kept = max((end for end, row in _rows(self.folder) if step and row["step"] <= step), default=0)
        if size and not step and not (self.folder / EVENTS).exists():
            raise UserError(f"{rows} was not written by trainkeel; choose another folder")
        places = (self.folder / SUPERSEDED / str(number) for number in itertools.count(1))
        superseded = next(place for place in places if not os.path.lexists(place))
        if size > kept:
            with rows.open("rb") as old, atomic_file(superseded / METRICS) as copy:
                old.seek(kept)
                shutil.copyfileobj(old, copy)
        self._events = EventFile(self.folder / "tensorboard", step)
        self._file = rows.open("ab")
        self._file.truncate(kept)
        (self.folder / "media").mkdir(exist_ok=True)
        for series in (self.folder / "media").iterdir():
            clear_temporaries(series)
        self._move_dropped_media(superseded)

    def _move_dropped_media(self, superseded: Path) -> None:
        """Move the pictures of the steps that were cut off. The event file's copy proves that a picture is ours."""
        for name, step, digest in self._events.dropped_images:
            for place in (_media_path(name, step, Image.suffix), _media_path(name, step, Video.suffix)):
                if (self.folder / place).is_file() and sha256(self.folder / place) == digest:
                    (superseded / place).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(self.folder / place, superseded / place)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """Add values to a step's row.

        Args:
            step: The step. It may repeat, but it cannot decrease.
            values: Numbers, tensors with one element, `Image`s, `Video`s or `Histogram`s, by name.

        Raises:
            ValueError: If the step is before the last one.
            TypeError: If a value is of another kind.
        """
        if step < self._step:
            raise ValueError(f"cannot log step {step} after step {self._step}")
        if step > self._step:
            self.flush()
        self._step, found = step, scalars(values)
        self._row |= found
        self._events.write(step, {**values, **found})
        for name, value in values.items():
            if isinstance(value, Image | Video):
                self._events.file.flush()  # The event proves that the picture is ours, so it is written first.
                with atomic_file(self.folder / _media_path(name, step, value.suffix)) as file:
                    file.write(value.data)

    def flush(self, sync: bool = False) -> None:
        """End the current step's row, so that readers see it.

        Args:
            sync: Whether to wait for the disk. Do so before a checkpoint, so that a crash cannot lose its logs.
        """
        if self._row:
            self._file.write(to_json({"step": self._step, **self._row}).encode() + b"\n")
            self._row = {}
        for file in (self._file, self._events.file):
            file.flush()
            if sync:
                os.fsync(file.fileno())

    def close(self) -> None:
        """Write the last row and close the files."""
        with self._file, self._events.file:
            self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _media_path(name: str, step: int, suffix: str) -> Path:
    return Path("media", quote(name, safe=" ").replace(".", "%2E"), f"{step:08d}{suffix}")


def scalars(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the values that are not media, as Python numbers."""
    found = {}
    for name, value in values.items():
        if isinstance(value, Image | Video | Histogram):
            continue
        number = value.item() if hasattr(value, "item") and all(n == 1 for n in value.shape) else value
        if name == "step" or not isinstance(number, numbers.Real):
            raise TypeError(f"cannot log {name}: expected a number, Image, Video or Histogram, not named step")
        found[name] = number if isinstance(number, int) else float(number)
    return found


def read_metrics(folder: PathLike) -> list[dict[str, Any]]:
    """Read a run's metrics.jsonl.

    Args:
        folder: The run folder.

    Returns:
        One dict for each row, with its `step`. A value that was not finite is None.
    """
    return [row for _, row in _rows(Path(folder))]


def list_media(folder: Path) -> dict[str, dict[int, Path]]:
    """Return a run's images and videos by name and step, in order."""
    media: dict[str, dict[int, Path]] = {}
    for path in sorted(folder.glob("media/*/*")):
        if path.suffix in (Image.suffix, Video.suffix) and path.stem.isdecimal():
            media.setdefault(unquote(path.parent.name), {})[int(path.stem)] = path
    return media


def _rows(folder: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the end offset and the values of each complete row. A kill may have cut the last row short."""
    if not (folder / METRICS).exists():
        return
    with (folder / METRICS).open("rb") as file:
        for line in iter(file.readline, b""):
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int):
                yield file.tell(), row
