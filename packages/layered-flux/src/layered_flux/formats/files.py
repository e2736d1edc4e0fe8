"""A set of layered designs on disk."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Self

from layered_flux.designs.design import Design
from layered_flux.formats.digests import digest_of, file_digest, split_by_hash
from layered_flux.formats.ora import read_ora
from layered_flux.formats.psd import read_psd
from layered_flux.formats.records import LISTINGS, locate, read_records, text_at
from layered_flux.formats.samples import METADATA, WHOLE, Sample
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.vision.sources import log_skipped, portable, suffix, walk

READERS = {"psd": read_psd, "psb": read_psd, "ora": read_ora}
Item = tuple[str, Sample | Path]  # A design's name within its source, and its sample folder or document.


def read_design(path: PathLike) -> Design:
    """Read a layered design.

    Args:
        path: A sample folder, a PSD file or an OpenRaster file.

    Returns:
        The design, with its visible layers from the bottom up.

    Raises:
        UserError: If the path is of another kind, is damaged, or exceeds the limits on size and layers.

    Example:
        >>> from layered_flux import DesignGenerator, SynthConfig, write_ora
        >>> design = DesignGenerator(SynthConfig())[0]
        >>> write_ora(design, "design.ora")
        >>> read_design("design.ora").boxes == design.boxes
        True
    """
    path = Path(path)
    if path.is_dir():
        return Sample.open(path).read()
    if suffix(path.name) not in READERS:
        raise UserError(f"{path} is not a sample folder, a .psd file or an .ora file")
    return READERS[suffix(path.name)](path)


class DesignFiles:
    """A sequence of designs that are read from sample folders and documents when they are indexed."""

    def __init__(self, name: str, items: Sequence[Item]) -> None:
        self.name, self.items = name, items

    @classmethod
    def below(cls, source: PathLike, key: str) -> Self:
        """Open all designs below a folder, those that a JSONL file lists, or a single document."""
        root = Path(source)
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
        """Return the training designs and the held-out ones, split by name. If none is held out, both are all."""
        train, held = split_by_hash(self.items, [name for name, _ in self.items], fraction)
        if not held:
            return self, DesignFiles(f"{self.name}, not held out", self.items)
        return DesignFiles(self.name, train), DesignFiles(f"{self.name}, held out", held)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the designs' content that needs no picture to be decoded."""

        def identity(item: Sample | Path) -> object:
            if isinstance(item, Path):
                return file_digest(item)
            sizes = [file.stat().st_size for file in item.files]
            return file_digest(item.folder / WHOLE), sizes, item.caption, [entry.box for entry in item.entries]

        return digest_of([identity(item) for _, item in self.items])

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Design:
        item = self.items[index][1]
        return read_design(item) if isinstance(item, Path) else item.read()


def _in_folder(root: Path) -> list[Item]:
    names = sorted(walk(root))
    folders = {name.rpartition("/")[0] for name in names if name.rpartition("/")[2] == WHOLE}
    folders |= {name.rpartition("/")[0] for name in names if name.endswith(f"/{METADATA}")}
    loose = [name for name in names if name.rpartition("/")[0] not in folders]
    documents = [name for name in loose if suffix(name) in READERS]
    if folders or documents:
        log_skipped([name for name in loose if suffix(name) not in (*READERS, *LISTINGS)], str(root))
    samples = [(portable(name or root.resolve().name), Sample.open(root / name)) for name in sorted(folders)]
    return [*samples, *((portable(name), root / name) for name in documents)]


def _listed(path: Path) -> list[Item]:
    items: list[Item] = []
    for where, record in read_records(path):
        name = PureWindowsPath(text_at(record, "sample_dir", where)).as_posix()
        if not name.strip("."):
            raise UserError(f"{where}: sample_dir is missing")
        items.append((portable(name), Sample.open(locate([path.parent], name), record, where)))
    return items
