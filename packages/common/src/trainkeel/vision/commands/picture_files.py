"""Write a folder with one file for each picture. This module needs torch."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import PIL.Image

from trainkeel.errors import RunError, UserError
from trainkeel.io.atomic import PathLike, atomic_file, check_output
from trainkeel.logs.progress import Progress
from trainkeel.torch import Runtime
from trainkeel.vision.data.config import EIGHT_BIT
from trainkeel.vision.data.display import to_pixels
from trainkeel.vision.sources.dispatch import without_built_in

Range = tuple[float, float]  # The stored values that -1 and 1 stand for.


def check_picture_folder(out: PathLike | None, inputs: Iterable[object]) -> Path:
    """Return `out` as a path, if it is a new or an empty folder."""
    if out is None or Path(out).suffix.lower() in (".png", ".npz"):
        raise UserError("each picture gets a file of its own, so --out must name a folder")
    folder = check_output(out, folder=True, inputs=without_built_in(inputs))
    if folder.exists() and (found := next(folder.iterdir(), None)):
        raise UserError(f"{folder} already holds {found.name}; choose a new or an empty folder")
    return folder


def run_jobs(
    work: Callable[[int], dict[str, float]], count: int, title: str, out: Path, runtime: Runtime
) -> dict[str, Any]:
    """Share the pictures among the ranks, and return their number and the means of what `work` returned."""
    runtime.gather(None)  # Every rank has found the folder empty before one of them writes to it.

    def own_share() -> list[dict[str, float]]:
        scores = []
        with Progress(title, count, 0, show=runtime.is_main) as progress:
            for job in range(runtime.rank, count, runtime.size):
                scores.append(work(job))
                progress.update(job + 1, "")
        return scores

    scores = [row for share in runtime.on_all(own_share) for row in share]
    return {"n": count, "path": out} | {name: float(np.mean([row[name] for row in scores])) for name in scores[0]}


def picture_suffix(channels: int, limits: Range) -> str:
    """Return .png, or .npy for the scientific values and the numbers of channels that a PNG cannot hold."""
    return ".png" if limits == EIGHT_BIT and channels in (1, 3) else ".npy"


def write_picture(path: Path, picture: np.ndarray, limits: Range) -> None:
    """Write a picture [C, H, W] in [-1, 1] in the format that the path's suffix names."""
    if not np.isfinite(picture).all():
        raise RunError(f"{path.name} would hold NaN or infinity; check the model's weights, or try run.precision=fp32")
    # Converting a band of rows at a time keeps the temporary arrays small.
    bands = np.array_split(picture, -(-picture.shape[1] // 256), axis=1)
    pixels = np.concatenate([to_pixels(band[None], limits)[0] for band in bands])
    with atomic_file(path) as file:
        if path.suffix == ".npy":
            np.save(file, pixels)
        else:
            PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG")


def file_names(names: Sequence[str], suffix: str) -> list[str]:
    """Return a different relative path for each picture, as near to its own name as is safe."""

    def safe(name: str) -> PurePosixPath:
        if index := re.search(r"\[(\d+)\]$", name):  # A picture in an array has only its number.
            return PurePosixPath(f"{int(index[1]):06d}.item")
        return PurePosixPath(*(part for part in re.split(r"[/\\]", name) if part.strip(".")))

    paths = [safe(name) for name in names]
    short = [f"{path.with_suffix('')}{suffix}" for path in paths]
    # Some file systems ignore case, so two names that differ only in it count as one.
    uses = Counter(name.lower() for name in short)
    return [
        name if uses[name.lower()] == 1 else f"{path}-{i}{suffix}"
        for i, (name, path) in enumerate(zip(short, paths, strict=True))
    ]
