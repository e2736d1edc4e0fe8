"""WebDataset tar shards. An index of the members' offsets gives random access to them."""

import io
import logging
import os
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from trainkeel.errors import UserError
from trainkeel.io.archives import check_member, reading
from trainkeel.io.json_text import parse_json
from trainkeel.io.text import decode_text
from trainkeel.vision.sources.folders import FileStore
from trainkeel.vision.sources.labels import MANIFEST, label_tables, labels_from_folders, labels_from_values
from trainkeel.vision.sources.listing import READABLE, is_ignored, is_image, log_skipped, suffix, warn_of_repeats

logger = logging.getLogger(__name__)

PICKLES = {"pkl", "pickle", "pyd", "pth", "pt", "ckpt", "joblib"}
LABEL_FIELDS = ("label", "cls", "class", "class_id", "category")
MAX_SIDECAR_BYTES = 2**24
# A group is the members whose names agree up to the first dot. A matcher takes a group's images, its labels by member
# and the shard's path. It returns the label (or None) of each image that is to be used.
Matcher = Callable[[list[str], dict[str, Any], Path], dict[str, Any]]


class ShardStore(FileStore):
    """The samples in tar shards.

    A sample is the members whose names agree up to the first dot: an image, and maybe a .cls or .json label. If labels'
    names agree with images' beyond that dot, as in shot_0.25.png and shot_0.25.cls, each such pair is a sample.
    """

    def __init__(self, name: str, paths: list[Path], channels: int | None, match: Matcher | None = None) -> None:
        self.paths = [path.absolute() for path in paths]
        self.root = Path(os.path.commonpath([path.parent for path in paths]))
        names, locations, values = [], [], []
        skipped: list[str] = []
        for shard, path in enumerate(paths):
            prefix = path.relative_to(self.root).as_posix()
            for member, info, label in _samples(path, skipped, match or _match):
                names.append(f"{prefix}/{member}")
                locations.append((shard, info.offset_data, info.size))
                values.append(label)
        if not names:
            raise UserError(f"{name} holds no images")
        _log_unused(skipped, name)
        self._dotted = any(len(_stems(member)) > 1 for member in (*names, *skipped))
        self.locations = np.array(locations, np.int64)  # [n, 3]: shard, offset and size.
        super().__init__(name, names, self.locations[:, 2].tolist(), channels)
        missing = values.count(None)
        if missing == 0:
            self.labels = labels_from_values(values, name)
        elif missing < len(values):
            raise UserError(f"{self.where(values.index(None))} has no label, unlike others ({missing} such images)")
        elif len(paths) == 1:  # A plain archive of class folders.
            labels = labels_from_folders([name.partition("/")[2] for name in names], name)
            self.labels = labels if labels and len(labels.classes) > 1 else None

    def earlier_reading(self) -> "ShardStore | None":
        return ShardStore(self.name, self.paths, self.channels, _match_by_first_dot) if self._dotted else None

    def where(self, index: int) -> str:
        return f"{self.root}/{self.names[index]}"

    def open(self, index: int) -> IO[bytes]:
        shard, offset, size = self.locations[index]
        with self.paths[shard].open("rb") as file:
            file.seek(offset)
            return io.BytesIO(file.read(size))


def _samples(path: Path, skipped: list[str], match: Matcher) -> Iterator[tuple[str, tarfile.TarInfo, Any]]:
    """Yield the name, the tar header and the label (or None) of each image. Unused members are added to `skipped`."""
    with reading(path, "an uncompressed tar archive"), path.open("rb") as file, tarfile.open(None, "r:", file) as tar:
        groups: dict[str, dict[str, tarfile.TarInfo]] = {}  # The members by their names up to the first dot.
        names = []
        for info in tar:
            name = check_member(info.name, path)
            if info.isdir() or is_ignored(name):
                continue
            folder, _, base = name.rpartition("/")
            key, *extensions = base.split(".")
            if PICKLES & {extension.lower() for extension in extensions}:
                raise UserError(f"{path} is refused: its member {name} is a pickle, which could run code")
            image = is_image(name, path)
            if info.isreg() and not info.issparse():
                groups.setdefault(f"{folder}/{key}", {})[name] = info
                names.append(name)
            elif image:
                raise UserError(f"{path}/{name} is a link, not a file; pack with tar --dereference --hard-dereference")
        # tarfile takes a cut or a damaged header for the archive's end.
        file.seek(tar.offset)
        if file.read(512) != bytes(512):
            raise UserError(f"{path} is cut short or damaged after {tar.offset:,} bytes")
        warn_of_repeats(names, str(path))
        for members in groups.values():
            images = [name for name in members if suffix(name) in READABLE]
            labels = _labels(file, members, path) if images else {}
            chosen = match(images, labels, path)
            skipped += (name for name in members if name not in chosen and name not in labels)
            yield from ((name, members[name], chosen[name]) for name in images if name in chosen)


def _match(images: list[str], labels: dict[str, Any], path: Path) -> dict[str, Any]:
    """Split a group's images into samples, and return each sample's own images with its label (or None).

    A label belongs to the images that share the most dotted parts with its name.
    """
    all_stems = {stem for name in images for stem in _stems(name)}
    full_stems = {_stems(name)[0] for name in images}
    labels_differ = len({(suffix(name), label) for name, label in labels.items()}) > len(set(map(suffix, labels)))
    by_key: dict[str, Any] = {}
    for name in sorted(labels, key=lambda name: suffix(name) != "cls"):  # A .cls file wins over a .json file.
        key = next(stem for stem in _stems(name) if stem in all_stems)
        # If the image of shot_0.50.cls is missing, that label must not go to shot_0.25.png.
        if labels_differ and key != _stems(name)[0] and key not in full_stems:
            raise UserError(f"{path}/{name} is a label, but no image has its name; rename or remove it")
        by_key.setdefault(key, labels[name])
    samples: dict[str | None, list[str]] = {}
    for name in images:
        label_key = next((stem for stem in _stems(name) if stem in by_key), None)
        samples.setdefault(label_key, []).append(name)
    return {name: by_key.get(key or "") for key, names in samples.items() for name in _own_images(names)}


def _match_by_first_dot(images: list[str], labels: dict[str, Any], path: Path) -> dict[str, Any]:
    """Take the whole group for one sample with one label, as version 0.1 did."""
    label = next((labels[name] for kind in ("cls", "json") for name in labels if suffix(name) == kind), None)
    ranks = {name: (suffix(name) == "npy", len(_stems(name)) > 1) for name in images}
    return {name: label for name, rank in ranks.items() if rank == min(ranks.values())}


def _stems(name: str) -> list[str]:
    """Return the name up to each dot of its last part, longest first: a/1.mask.png gives a/1.mask and a/1."""
    return [name[:place] for place in range(len(name) - 1, name.rfind("/"), -1) if name[place] == "."]


def _own_images(names: list[str]) -> list[str]:
    """Return a sample's own images: 1.jpg goes before an annotation such as 1.mask.png, and both before 1.npy."""
    pictures = [name for name in names if suffix(name) != "npy"] or names
    full_stems = {_stems(name)[0] for name in pictures}
    return [name for name in pictures if full_stems.isdisjoint(_stems(name)[1:])]


def _labels(file: IO[bytes], members: dict[str, tarfile.TarInfo], path: Path) -> dict[str, Any]:
    """Return the label in each .cls or .json member that has one. X.json is not read if there is an X.cls."""
    labels = {}
    plain = {_stems(name)[0] for name in members if suffix(name) == "cls"}
    for name, info in members.items():
        kind = suffix(name)
        if kind not in ("cls", "json") or (kind == "json" and _stems(name)[0] in plain):
            continue
        if info.size > MAX_SIDECAR_BYTES:
            raise UserError(f"{path}/{name} is larger than the limit of {MAX_SIDECAR_BYTES:,} bytes")
        file.seek(info.offset_data)
        text = decode_text(file.read(info.size), f"{path}/{name}")
        content = text.strip() if kind == "cls" else parse_json(text, f"{path}/{name}")
        if isinstance(content, dict):
            fields = {key.lower(): value for key, value in content.items()}
            content = next((fields[key] for key in LABEL_FIELDS if key in fields), None)
        if isinstance(content, str | int | float):
            labels[name] = content
    return labels


def _log_unused(names: list[str], source: str) -> None:
    """Count the unused members. Images and label files among them get a warning, since they may have been meant."""
    log_skipped([name for name in names if suffix(name) not in READABLE], source)
    if images := [name for name in names if suffix(name) in READABLE]:
        logger.warning(
            "%s: %d image(s) such as %s are left out, as annotations of an image whose name begins alike",
            *(source, len(images), images[0]),
        )
    if tables := label_tables(names) + [name for name in names if name.rpartition("/")[2].lower() == MANIFEST]:
        logger.warning("%s: %s is not read inside a tar archive; for its labels, unpack or zip it", source, tables[0])
