"""WebDataset tar shards, read at random through an index of offsets."""

import io
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from trainkeel.errors import UserError
from trainkeel.files import decode_text
from trainkeel.json_text import parse_json
from trainkeel.reading import check_member, reading
from trainkeel.vision.folders import FileStore
from trainkeel.vision.labels import labels_from_folders, labels_from_values
from trainkeel.vision.listing import READABLE, is_ignored, is_image, log_skipped, suffix

PICKLES = {"pkl", "pickle", "pyd", "pth", "pt", "ckpt", "joblib"}
LABEL_FIELDS = ("label", "cls", "class", "class_id", "category")
MAX_SIDECAR_BYTES = 2**24


class ShardStore(FileStore):
    """A sample is the members whose names agree up to the first dot: an image, and maybe a .cls or .json label."""

    def __init__(self, name: str, paths: list[Path], channels: int | None) -> None:
        self.paths = [path.absolute() for path in paths]
        self.root = Path(os.path.commonpath([path.parent for path in paths]))
        names, places, values = [], [], []
        skipped: list[str] = []
        for shard, path in enumerate(paths):
            prefix = path.relative_to(self.root).as_posix()
            for member, info, label in _samples(path, skipped):
                names.append(f"{prefix}/{member}")
                places.append((shard, info.offset_data, info.size))
                values.append(label)
        if not names:
            raise UserError(f"{name} holds no images")
        log_skipped(skipped, name)
        self.places = np.array(places, np.int64)
        super().__init__(name, names, self.places[:, 2].tolist(), channels)
        if (missing := values.count(None)) == 0:
            self.labels = labels_from_values(values, name)
        elif missing < len(values):
            raise UserError(f"{self.where(values.index(None))} has no label, unlike others ({missing} such images)")
        elif len(paths) == 1:  # A plain archive of class folders.
            labels = labels_from_folders([name.partition("/")[2] for name in names], name)
            self.labels = labels if labels and len(labels.classes) > 1 else None

    def where(self, index: int) -> str:
        return f"{self.root}/{self.names[index]}"

    def open(self, index: int) -> IO[bytes]:
        shard, offset, size = self.places[index]
        with self.paths[shard].open("rb") as file:
            file.seek(offset)
            return io.BytesIO(file.read(size))


def _samples(path: Path, skipped: list[str]) -> Iterator[tuple[str, tarfile.TarInfo, Any]]:
    """The name, the place and the label (or None) of each image in a shard. Unused members join `skipped`."""
    with reading(path, "an uncompressed tar archive"), path.open("rb") as file, tarfile.open(None, "r:", file) as tar:
        samples: dict[str, dict[str, tarfile.TarInfo]] = {}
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
                samples.setdefault(f"{folder}/{key}", {})[name] = info
            elif image:
                raise UserError(f"{path}/{name} is a link, not a file; pack with tar --dereference --hard-dereference")
        # tarfile takes a cut or a damaged header for the archive's end.
        file.seek(tar.offset)
        if file.read(512) != bytes(512):
            raise UserError(f"{path} is cut short or damaged after {tar.offset:,} bytes")
        for members in samples.values():
            images = _images(list(members))
            label = _label(file, members, path) if images else None
            skipped += (name for name in members if name not in images and suffix(name) not in ("cls", "json"))
            for name in images:
                yield name, members[name], label


def _images(names: list[str]) -> list[str]:
    """A sample's own image: 1.jpg goes before an annotation such as 1.mask.png, and both before 1.npy."""
    ranks = {
        name: (suffix(name) == "npy", name.rpartition("/")[2].count(".") > 1)
        for name in names
        if suffix(name) in READABLE
    }
    return [name for name, rank in ranks.items() if rank == min(ranks.values())]


def _label(file: IO[bytes], members: dict[str, tarfile.TarInfo], path: Path) -> Any:
    for kind in ("cls", "json"):
        for name, info in members.items():
            if suffix(name) != kind:
                continue
            if info.size > MAX_SIDECAR_BYTES:
                raise UserError(f"{path}/{name} is larger than the limit of {MAX_SIDECAR_BYTES:,} bytes")
            file.seek(info.offset_data)
            text = decode_text(file.read(info.size))
            content = text if kind == "cls" else parse_json(text, f"{path}/{name}")
            if isinstance(content, dict):
                fields = {key.lower(): value for key, value in content.items()}
                content = next((fields[key] for key in LABEL_FIELDS if key in fields), None)
            if isinstance(content, str | int | float):
                return content
    return None
