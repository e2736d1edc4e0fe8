"""A set of layered designs on disk."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Self

from layered_flux.formats.digests import digest_of, file_digest, held_out
from layered_flux.formats.ora import read_ora
from layered_flux.formats.psd import read_psd
from layered_flux.formats.records import LISTINGS, locate, read_lines, text_at
from layered_flux.formats.samples import METADATA, WHOLE, Sample
from layered_flux.designs.design import Design
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.vision.sources import log_skipped, portable, suffix, walk

READERS = {"psd": read_psd, "psb": read_psd, "ora": read_ora}


def read_design(path: PathLike) -> Design:
    """A sample folder, a PSD file or an OpenRaster file."""
    path = Path(path)
    if path.is_dir():
        return Sample.open(path).read()
    if suffix(path.name) not in READERS:
        raise UserError(f"{path} is not a sample folder, a .psd file or an .ora file")
    return READERS[suffix(path.name)](path)


class DesignFiles:
    """Sample folders and documents, each under its name within the source."""

    def __init__(self, name: str, items: Sequence[tuple[str, Sample | Path]]) -> None:
        self.name, self.items = name, items

    @classmethod
    def below(cls, source: PathLike, key: str) -> Self:
        """All in a folder and below it, those that a JSONL file lists, or one document."""
        root = Path(source)
        items: list[tuple[str, Sample | Path]]
        if root.is_dir():
            items = _in_folder(root)
        elif not root.exists():
            raise UserError(f"{key}={source} does not exist")
        elif suffix(root.name) in LISTINGS:
            items = _listed(root)
        else:
            items = [(root.name, root)] if suffix(root.name) in READERS else []
        if not items:
            raise UserError(f"{key}={source} holds no layered designs: sample folders, .psd files or .ora files")
        return cls(str(source), sorted(items, key=lambda item: item[0]))

    def split(self, fraction: float) -> tuple["DesignFiles", "DesignFiles"]:
        """Those for training, and those held out by their names; with none held out, both are all of them."""
        held = held_out([name for name, _ in self.items], fraction)
        if not any(held):
            return self, DesignFiles(f"{self.name}, not held out", self.items)
        train, rest = ([item for item, out in zip(self.items, held, strict=True) if out == side] for side in (0, 1))
        return DesignFiles(self.name, train), DesignFiles(f"{self.name}, held out", rest)

    @cached_property
    def fingerprint(self) -> str:
        def of(item: Sample | Path) -> object:
            if isinstance(item, Path):
                return file_digest(item)
            sizes = [file.stat().st_size for file in item.files]
            return file_digest(item.folder / WHOLE), sizes, item.caption, [entry.box for entry in item.entries]

        return digest_of([of(item) for _, item in self.items])

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Design:
        item = self.items[index][1]
        return read_design(item) if isinstance(item, Path) else item.read()


def _in_folder(root: Path) -> list[tuple[str, Sample | Path]]:
    names = sorted(walk(root))
    folders = {name.rpartition("/")[0] for name in names if name.rpartition("/")[2] == WHOLE}
    folders |= {name.rpartition("/")[0] for name in names if name.endswith(f"/{METADATA}")}
    loose = [name for name in names if name.rpartition("/")[0] not in folders]
    documents = [name for name in loose if suffix(name) in READERS]
    if folders or documents:
        log_skipped([name for name in loose if suffix(name) not in (*READERS, *LISTINGS)], str(root))
    samples = [(portable(name or root.resolve().name), Sample.open(root / name)) for name in sorted(folders)]
    return [*samples, *((portable(name), root / name) for name in documents)]


def _listed(path: Path) -> list[tuple[str, Sample | Path]]:
    items: list[tuple[str, Sample | Path]] = []
    for where, record in read_lines(path):
        if not (name := PureWindowsPath(text_at(record, "sample_dir", where)).as_posix()).strip("."):
            raise UserError(f"{where}: sample_dir is missing")
        items.append((portable(name), Sample.open(locate([path.parent], name), record, where)))
    return items
