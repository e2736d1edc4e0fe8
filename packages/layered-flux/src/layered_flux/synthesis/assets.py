"""A user's folder of pictures or fonts, for the generator to draw from."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.random import Generator

from layered_flux.formats.digests import file_digest, held_out
from layered_flux.designs.design import Layer
from layered_flux.designs.pictures import check_size, read_rgba, resized, size_of
from trainkeel.errors import UserError
from trainkeel.io import reading
from trainkeel.vision.formats import open_picture
from trainkeel.vision.sources import select_images, suffix, walk

log = logging.getLogger(__name__)
FONTS = ("ttf", "otf", "ttc")
SMALL = 160  # Pictures that are needed at no more than this side stay in memory.


@dataclass(frozen=True)
class Assets:
    """Files by their content's digest, so copies count once and are never on both sides of a split."""

    files: tuple[Path, ...]
    digests: tuple[str, ...]

    def split(self, fraction: float) -> tuple["Assets", "Assets"]:
        """Those for training, and those held out; with too few to split, both are all of them."""
        held = held_out(list(self.digests), fraction)
        return (self._where([not x for x in held]), self._where(held)) if any(held) else (self, self)

    def _where(self, chosen: list[bool]) -> "Assets":
        indices = np.flatnonzero(chosen)
        return Assets(tuple(self.files[i] for i in indices), tuple(self.digests[i] for i in indices))

    def pick(self, rng: Generator) -> Path:
        return self.files[rng.integers(len(self.files))]

    def picture(self, rng: Generator, side: int) -> tuple[np.ndarray, str]:
        """One picture without its clear margin, good for drawing at up to `side` pixels, and its name in words."""
        for _ in range(100):
            path = self.pick(rng)
            if (pixels := _small(path, side) if side <= SMALL else _trimmed(path)) is not None:
                return pixels, re.sub(r"[\s_-]+", " ", path.stem).strip()
        raise UserError(f"the pictures beside {path} are wholly transparent")


def open_assets(folder: str, key: str, suffixes: Collection[str] = ()) -> Assets:
    """All pictures below a folder, or all files with these `suffixes`."""
    root = Path(folder)
    if not root.is_dir():
        raise UserError(f"{key}={folder} is not a folder")
    if suffixes:
        paths = [root / name for name in sorted(walk(root)) if suffix(name) in suffixes]
    else:
        paths = _readable([root / name for name in select_images(walk(root), f"{key}={folder}")], key)
    if not paths:
        raise UserError(f"{key}={folder} holds no {'.' + ' or .'.join(suffixes) if suffixes else 'readable'} files")
    files = {file_digest(path): path for path in reversed(paths)}
    return Assets(tuple(files[digest] for digest in sorted(files)), tuple(sorted(files)))


def _readable(paths: list[Path], key: str) -> list[Path]:
    """Collections of clip art hold a few giants; those are named and left out."""
    good, problems = [], []
    for path in paths:
        try:
            with reading(path, "an image"), path.open("rb") as file:
                check_size((picture := open_picture(file, str(path))).size, path)
                picture.verify()
            good.append(path)
        except UserError as error:
            problems.append(str(error))
    if problems and not good:
        raise UserError(f"{key}: {problems[0]}")
    for problem in problems:
        log.warning("%s: left out, since %s", key, problem)
    return good


def _trimmed(path: Path) -> np.ndarray | None:
    layer = Layer.at(read_rgba(path), 0, 0).tightened()
    if layer is None:
        log.warning("%s is wholly transparent, and is left out", path)
    return None if layer is None else layer.pixels


def _small(path: Path, side: int) -> np.ndarray | None:
    return _thumbnail(path, path.stat().st_mtime_ns, side)


@lru_cache(maxsize=10_000)
def _thumbnail(path: Path, changed: int, side: int) -> np.ndarray | None:
    pixels = _trimmed(path)
    if pixels is None or (scale := 1.5 * side / max(pixels.shape[:2])) >= 1:
        return pixels
    width, height = (max(1, round(length * scale)) for length in size_of(pixels))
    return resized(pixels, (width, height))
