"""Logging from a user's own training loop to the console, a JSONL file and TensorBoard."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from rl_tools.original.helpers.tensors import to_np
from trainkeel.io import PathLike, to_json
from trainkeel.logs import EventFile, Histogram, Image, Video

VIDEO_FPS = 16


class Logger:
    """Collects scalars and media, and writes them together when `write` gives them a step.

    Args:
        logdir: The folder for the logs. What it already holds is kept.
        filename: The name of the JSONL file for the scalars.
    """

    def __init__(self, logdir: PathLike, filename: str = "metrics.jsonl") -> None:
        self._folder = Path(logdir)
        self._events = EventFile(self._folder, step=None)
        self._rows = self._folder / filename
        self._scalars: dict[str, float] = {}
        self._media: dict[tuple[type, str], Image | Video | Histogram] = {}
        self._last_rate: tuple[int, float] | None = None

    def scalar(self, name: str, value: Any) -> None:
        """Collect a number.

        Args:
            name: The tag under which it is logged.
            value: A number, or a tensor with one element.
        """
        self._scalars[name] = float(value.detach() if isinstance(value, Tensor) else value)

    def image(self, name: str, value: Any) -> None:
        """Collect an image.

        Args:
            name: The tag under which it is logged.
            value: Pixels [C, H, W], as uint8 or as floats in [0, 1].

        Raises:
            ValueError: If the shape is wrong.
        """
        self._media[Image, name] = Image(_pixels(name, value, "CHW").transpose(1, 2, 0))

    def video(self, name: str, value: Any) -> None:
        """Collect video clips, which are shown side by side.

        Args:
            name: The tag under which it is logged.
            value: Clips [B, T, H, W, C], as uint8 or as floats in [0, 1].

        Raises:
            ValueError: If the shape is wrong.
        """
        self._media[Video, name] = Video(np.concatenate(_pixels(name, value, "BTHWC"), axis=2), VIDEO_FPS)

    def histogram(self, name: str, value: Any) -> None:
        """Collect a histogram.

        Args:
            name: The tag under which it is logged.
            value: An array or a tensor of any shape.
        """
        self._media[Histogram, name] = Histogram(value)

    def write(self, step: int, fps: bool = False) -> None:
        """Print and store everything that was collected since the last call.

        Args:
            step: The step to which the values belong.
            fps: Whether to add `fps/fps`, the steps per second since the last call that asked for it.
        """
        step = int(step)
        if fps:
            self._scalars["fps/fps"] = self._rate(step)
        print(f"[{step}]", " / ".join(f"{name} {_digits(value)}" for name, value in self._scalars.items()))
        _append_line(self._rows, to_json({"step": step, **self._scalars}))
        self._events.write(step, {name if "/" in name else f"scalars/{name}": x for name, x in self._scalars.items()})
        for (_, name), item in self._media.items():
            self._events.write(step, {name: item})
        self._events.file.flush()
        self._scalars, self._media = {}, {}

    def log_hydra_config(
        self,
        config: DictConfig | Mapping[str, Any],
        name: str = "config",
        step: int = 0,
        log_hparams: bool = False,
        hparams_run_name: str = ".",
    ) -> None:
        """Show a config in TensorBoard, with its references resolved.

        Args:
            config: An OmegaConf config or a plain mapping.
            name: The config appears as the text `<name>/yaml`.
            step: The step under which it appears.
            log_hparams: Whether to log its values as hyperparameters too.
            hparams_run_name: The folder below `logdir` that gets the hyperparameters.
        """
        tree = config if isinstance(config, DictConfig) else OmegaConf.create(dict(config))
        self._events.write_text(step, f"{name}/yaml", f"```yaml\n{OmegaConf.to_yaml(tree, resolve=True)}```")
        self._events.file.flush()
        if log_hparams:
            with closing(EventFile(self._folder / hparams_run_name, step=None)) as events:
                events.write_hparams(step, dict(_dotted(OmegaConf.to_container(tree, resolve=True))))

    def close(self) -> None:
        """Close the TensorBoard event file."""
        self._events.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _rate(self, step: int) -> float:
        now = time.perf_counter()
        last_step, then = self._last_rate or (step, now)
        self._last_rate = step, now
        return (step - last_step) / (now - then) if now > then else 0.0


def _pixels(name: str, value: Any, axes: str) -> NDArray[Any]:
    array = to_np(value) if isinstance(value, Tensor) else np.asarray(value)
    if array.ndim != len(axes) or not array.size or array.shape[axes.index("C")] not in (1, 3, 4):
        raise ValueError(f"{name}: expected [{', '.join(axes)}] with 1, 3 or 4 channels, got {list(array.shape)}")
    return array


def _digits(value: float) -> str:
    """Format a number with at least one decimal, and up to four significant digits."""
    return f"{value:.1f}" if abs(value) >= 100 else str(float(f"{value:.4g}"))


def _append_line(path: Path, line: str) -> None:
    with path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # A killed writer left half a row, which must not spoil this one.
                line = "\n" + line
        file.write(line.encode() + b"\n")


def _dotted(value: Any, key: str = "") -> Iterator[tuple[str, bool | float | str]]:
    """Yield the dotted key and the value of each leaf, in the types that TensorBoard's hyperparameters allow."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _dotted(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value if isinstance(value, bool | int | float) else "null" if value is None else str(value)
