"""A user's folder of pictures or fonts, for the generator to draw from."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.random import Generator

from layered_flux.designs.design import Layer
from layered_flux.designs.pictures import check_size, read_rgba, resized, size_of
from layered_flux.formats.digests import file_digest, split_by_hash
from trainkeel.errors import UserError
from trainkeel.io import reading
from trainkeel.vision.formats import open_picture
from trainkeel.vision.sources import select_images, suffix, walk

log = logging.getLogger(__name__)
FONTS = ("ttf", "otf", "ttc")
SMALL = 160  # Pictures that are drawn at no more than this side are cached as thumbnails.


@dataclass(frozen=True)
class Assets:
    """Files identified by a digest of their content, so copies count once and never fall on both sides of a split."""

    files: tuple[Path, ...]
    digests: tuple[str, ...]

    def split(self, fraction: float) -> tuple["Assets", "Assets"]:
        """Return the training files and the held-out ones. If none is held out, both are all of them."""
        train, held = split_by_hash(zip(self.files, self.digests, strict=True), self.digests, fraction)
        if not held:
            return self, self
        return Assets(*zip(*train, strict=True)), Assets(*zip(*held, strict=True))

    def pick(self, rng: Generator) -> Path:
        """Return a random file."""
        return self.files[rng.integers(len(self.files))]

    def picture(self, rng: Generator, side: int) -> tuple[np.ndarray, str]:
        """Return a random picture without its margin, large enough to draw at `side` pixels, and its name in words."""
        for _ in range(100):
            path = self.pick(rng)
            pixels = _thumbnail(path, path.stat().st_mtime_ns, side) if side <= SMALL else _trimmed(path)
            if pixels is not None:
                return pixels, re.sub(r"[\s_-]+", " ", path.stem).strip()
        raise UserError(f"the pictures beside {path} are wholly transparent")


def open_assets(folder: str, key: str, suffixes: Collection[str] = ()) -> Assets:
    """Open all pictures below a folder or, if `suffixes` are given, all files with those."""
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
    """Return the paths that can be read. Collections of clip art often hold a few giants, which only get a warning."""
    good, problems = [], []
    for path in paths:
        try:
            with reading(path, "an image"), path.open("rb") as file:
                picture = open_picture(file, str(path))
                check_size(picture.size, path)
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
    if layer is not None:
        return layer.pixels
    log.warning("%s is wholly transparent, and is left out", path)
    return None


@lru_cache(maxsize=10_000)
def _thumbnail(path: Path, modified: int, side: int) -> np.ndarray | None:
    """Return the picture with its longer side at most 1.5·side. `modified` only makes an edited file miss the cache."""
    pixels = _trimmed(path)
    if pixels is None or 1.5 * side >= max(pixels.shape[:2]):
        return pixels
    scale = 1.5 * side / max(pixels.shape[:2])
    width, height = (max(1, round(length * scale)) for length in size_of(pixels))
    return resized(pixels, (width, height))
