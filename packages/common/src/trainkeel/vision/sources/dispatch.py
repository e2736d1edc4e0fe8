"""Choose the store that reads what the user named. A new kind of source is added to the choices here."""

import difflib
import glob
import itertools
import logging
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trainkeel.commands.user_code import PYTHON_OBJECT, call_factory, is_factory
from trainkeel.errors import UserError, import_extra
from trainkeel.vision.formats.header import is_one_image
from trainkeel.vision.sources import idx
from trainkeel.vision.sources.arrays import ArrayStore, map_npy, open_npz_images
from trainkeel.vision.sources.fashion import open_fashion_mnist, open_sample
from trainkeel.vision.sources.folders import FolderStore, SingleFile, ZipStore
from trainkeel.vision.sources.listing import READABLE, UNREADABLE, is_ignored, is_image, log_skipped, suffix, walk
from trainkeel.vision.sources.objects import open_object
from trainkeel.vision.sources.parquet import ParquetStore
from trainkeel.vision.sources.parquet_splits import NUMBERED, choose_splits, parquet_files, warn_of_mixed_splits
from trainkeel.vision.sources.shards import ShardStore
from trainkeel.vision.sources.store import Store
from trainkeel.vision.sources.tiff_stacks import open_tiff_source

logger = logging.getLogger(__name__)

BUILT_IN = {"sample": open_sample, "fashion-mnist": open_fashion_mnist}
MAX_SHARDS = 10**6


def open_store(source: object, key: str, channels: int | None, kwargs: Mapping[str, Any]) -> Store:
    """Open a source of any kind. Messages name it by the config `key`; `kwargs` go to a factory."""
    if isinstance(source, os.PathLike):
        return _open_path(Path(source).expanduser(), key, channels)
    if not isinstance(source, str):
        return open_object(source, type(source).__name__, channels)
    if source == PYTHON_OBJECT:
        raise UserError(f"the images were given as a Python object; pass it again, or set {key}")
    name, _, split = source.partition(":")
    if name in BUILT_IN and split in ("", "train", "test"):
        if Path(source).exists():
            logger.warning("%s=%s is the built-in data set; for your own, write ./%s", key, source, source)
        store = BUILT_IN[name]()
        return store.test if split == "test" and store.test else store
    if name in BUILT_IN and not Path(f"{name}.py").exists():
        raise UserError(f"{key}={source}: the splits are {name}:train and {name}:test")
    if is_factory(source):
        made = call_factory(source, kwargs, key)
        if isinstance(made, str | os.PathLike):
            return _open_path(Path(made), key, channels)
        return open_object(made, source, channels)
    if "://" in source:
        raise UserError(f"{key}={source}: only local files are read; download or mount them first")
    return _open_path(Path(source).expanduser(), key, channels)


def without_built_in(sources: Iterable[object]) -> list[object]:
    """Return the sources without the built-in data sets, whose names are no paths: `sample/` may hold outputs."""
    return [source for source in sources if not (isinstance(source, str) and source in BUILT_IN)]


def _open_path(path: Path, key: str, channels: int | None) -> Store:
    """Open a folder, a file, a folder inside a zip archive, or a pattern of shards."""
    try:
        if path.is_dir():
            return _open_folder(path, channels)
        if path.is_file():
            return _open_file(path, channels)
        for parent in path.parents:
            if suffix(parent.name) == "zip" and parent.is_file():
                return ZipStore(parent, path.relative_to(parent).as_posix(), channels)
        if re.search(r"[*?\[{]", str(path)):
            return _open_pattern(str(path), key, channels)
        raise UserError(f"{key}={path}: no such file or folder{_near_name(path)}")
    except OSError as error:
        raise UserError(f"{key}={path}: {error.strerror}") from error


def _open_folder(folder: Path, channels: int | None) -> Store:
    """Choose a store by what the folder holds."""
    if idx.idx_files(folder):
        return idx.open_idx_folder(folder, channels)
    sizes = walk(folder)
    shards = sorted(name for name in sizes if suffix(name) == "tar")
    has_images = any(suffix(name) in READABLE | UNREADABLE for name in sizes)
    if shards and not has_images:
        return ShardStore(str(folder), [folder / name for name in shards], channels)
    if shards:
        logger.warning("%s holds images and tar files; the images are used (for the shards, add /*.tar)", folder)
    tables = parquet_files(sizes)
    if tables and not has_images:
        train, test = choose_splits(folder, tables)
        log_skipped(sorted(sizes.keys() - set(tables)), str(folder))
        return ParquetStore(str(folder), train, channels, test)
    if numbered := [name for name in tables if NUMBERED.fullmatch(name)]:
        logger.warning(
            "%s holds images and Parquet shards such as %s; the images are used (for the shards, name their own folder"
            " or a pattern)",
            *(folder, numbered[0]),
        )
    return FolderStore(folder, sizes, channels)


def _open_file(path: Path, channels: int | None) -> Store:
    """Choose a store by the file's name."""
    kind = suffix(path.name)
    if kind == "zip":
        return ZipStore(path, "", channels)
    if kind == "tar":
        return ShardStore(str(path), [path], channels)
    if kind == "parquet":
        return ParquetStore(str(path), [path], channels)
    if kind == "tgz" or ".tar." in path.name.lower():
        raise UserError(f"{path}: a compressed tar archive cannot be read at random; decompress it to a .tar first")
    if kind == "npz":
        return open_npz_images(path, channels)
    if kind == "idx" or idx.IMAGES.fullmatch(path.name):
        return idx.open_idx(path, channels)
    if kind == "npy":
        mapped = map_npy(path)
        if not is_one_image(mapped.shape, channels):
            return ArrayStore(str(path), mapped, channels)
    if kind in ("tif", "tiff"):
        return open_tiff_source(path, channels)
    if not is_image(path.name, path.parent):
        raise UserError(f"{path} is not an image, a .zip, .tar, .parquet, .npz or .npy file, or an IDX images file")
    return SingleFile(path, channels)


def _open_pattern(pattern: str, key: str, channels: int | None) -> Store:
    """Open the shards that match a pattern, which must all be tar files or all be Parquet files."""
    paths = _matching_shards(pattern, key)
    kind = "parquet" if paths and suffix(paths[0].name) == "parquet" else "tar"
    if other := [path for path in paths if suffix(path.name) != kind]:
        raise UserError(
            f"{key}={pattern}: a pattern names .tar shards or .parquet shards, not {other[0]};"
            " for images, name their folder"
        )
    if kind == "tar":
        return ShardStore(pattern, paths, channels)
    warn_of_mixed_splits(pattern, paths)
    return ParquetStore(pattern, paths, channels)


def _matching_shards(pattern: str, key: str) -> list[Path]:
    """Return the files that match a pattern with braces or wildcards, each once."""
    paths = []
    for part in _expand_braces(pattern, key):
        found = sorted(glob.glob(part, recursive=True))  # noqa: PTH207 (the pattern may be absolute)
        if not found:
            raise UserError(f"{key}={pattern}: no file matches {part}")
        paths += [Path(name) for name in found if not is_ignored(Path(name).name)]
    return list(dict.fromkeys(paths))


def _expand_braces(pattern: str, key: str) -> list[str]:
    """Expand {000..127} and {a,b} as a shell does, to at most `MAX_SHARDS` names."""
    expand = import_extra("braceexpand", "common", "vision").braceexpand
    # The library lists each range in memory before it yields a name, so the ranges are measured first.
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)", pattern)
    count = math.prod(abs(float(last) - float(first)) + 1 for first, last in ranges)
    try:
        names = list(itertools.islice(expand(pattern, escape=False), MAX_SHARDS + 1)) if count <= MAX_SHARDS else []
    except ValueError as error:
        raise UserError(f"{key}={pattern}: no such file or folder, and as a pattern its braces do not match") from error
    if not 0 < len(names) <= MAX_SHARDS:
        raise UserError(f"{key}={pattern}: a pattern must name from 1 to {MAX_SHARDS:,} shards")
    return names


def _near_name(path: Path) -> str:
    """Suggest a similar name for the first part of `path` that does not exist, or return an empty string."""
    missing = next(part for part in (*reversed(path.parents), path) if not part.exists())
    known = [entry.name for entry in missing.parent.iterdir()] if missing.parent.is_dir() else []
    if len(path.parts) == 1:
        known += BUILT_IN
    by_lower = {name.lower(): name for name in known if name != missing.name}
    close = difflib.get_close_matches(missing.name.lower(), by_lower, n=1)
    return f"; did you mean {missing.with_name(by_lower[close[0]]) / path.relative_to(missing)}?" if close else ""
