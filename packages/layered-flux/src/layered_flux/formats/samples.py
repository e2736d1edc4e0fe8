"""The original project's sample folders: metadata.json, whole_image.png, base_image.png and a PNG for each layer."""

import os
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, Self

from layered_flux.designs.boxes import Box, checked_box, snap, union, xywh_to_xyxy, xyxy_to_xywh
from layered_flux.designs.design import KINDS, MAX_LAYERS, Design, Layer, check_layers
from layered_flux.designs.pictures import check_size, on_grey, read_rgba, resized, size_of, write_png
from layered_flux.formats.records import as_number, as_numbers, as_object, locate, read_object, text_at
from trainkeel.errors import UserError
from trainkeel.io import to_json

METADATA, WHOLE, BASE, LISTING = "metadata.json", "whole_image.png", "base_image.png", "scaleup_meta.jsonl"
VERSION = 1


class Entry(NamedTuple):
    """One layer as metadata.json describes it."""

    file: Path
    box: Box
    caption: str
    kind: str = ""


@dataclass(frozen=True)
class Sample:
    """A sample folder whose metadata has been checked and whose files exist."""

    folder: Path
    entries: tuple[Entry, ...]
    caption: str
    base_caption: str

    @classmethod
    def open(cls, folder: Path, record: dict[str, Any] | None = None, where: str = "") -> Self:
        """Check a folder against its metadata.json, or against `record`, a line of a listing found at `where`."""
        if record is None:
            record, where = read_object(folder / METADATA), str(folder / METADATA)
        version = as_number(record.get("version"))
        if isinstance(version, int) and version > VERSION:
            raise UserError(f"{where} has format version {version}; this layered-flux reads up to {VERSION}")
        layers = record.get("layers")
        if not isinstance(layers, list) or len(layers) > MAX_LAYERS:
            raise UserError(f"{where}: expected a list of at most {MAX_LAYERS:,} layers under the key layers")
        entries = tuple(_entry(folder, layer, index, f"{where}, layer {index}") for index, layer in enumerate(layers))
        sample = cls(folder, entries, text_at(record, "whole_caption", where), text_at(record, "base_caption", where))
        if missing := [file for file in sample.files if not os.path.isfile(file)]:  # noqa: PTH113 (it never raises)
            raise UserError(f"{missing[0]} is missing")
        return sample

    @property
    def files(self) -> list[Path]:
        return [self.folder / WHOLE, self.folder / BASE, *(entry.file for entry in self.entries)]

    def read(self, crop: bool = True) -> Design:
        """Return the design. Without `crop`, a layer keeps any pixels that its file has outside its box."""
        flat = on_grey(read_rgba(self.folder / WHOLE))
        size, layers = size_of(flat), []
        check_layers([xyxy_to_xywh(snap(entry.box, size, 1))[2:] for entry in self.entries], self.folder)
        for file, box, caption, kind in self.entries:
            checked_box(box, size, str(file))
            pixels = read_rgba(file)
            box_size = box[2] - box[0], box[3] - box[1]
            if size_of(pixels) == size:
                layer = Layer.at(pixels, 0, 0, caption, kind)
            else:
                check_size(box_size, f"the box of {file}")
                layer = Layer(resized(pixels, box_size), box, caption, kind)
            kept = box if crop else union([box, (layer.tightened() or layer.within(box)).box])
            layers.append(layer.within(snap(kept, size, 1)))
        background = resized(read_rgba(self.folder / BASE), size)
        return Design(background, tuple(layers), self.caption, self.base_caption, flat, self.folder.name)


def _entry(folder: Path, layer: Any, index: int, where: str) -> Entry:
    layer = as_object(layer, where)
    x0, y0, x1, y1 = checked_box(as_numbers(layer.get("box")), None, where)
    box = xywh_to_xyxy((round(x0), round(y0), max(round(x1) - round(x0), 1), max(round(y1) - round(y0), 1)))
    name = text_at(layer, "image_path", where)
    if not name:
        number = index if layer.get("layer_idx") is None else as_number(layer["layer_idx"])
        if not isinstance(number, int):
            raise UserError(f"{where}: layer_idx must be a whole number, got {number!r:.40}")
        name = f"layer_{number:02d}.png"
    # PureWindowsPath accepts both separators. Of a path that leaves the folder, only the file name counts.
    path = PureWindowsPath(name)
    parts = (path.name,) if path.anchor or ".." in path.parts else path.parts
    # The original's data also has other types, which say where a layer came from rather than what it shows.
    kind = str(layer.get("type")).strip().lower()
    file = locate([folder], "/".join(parts))
    return Entry(file, box, text_at(layer, "caption", where), kind if kind in KINDS else "")


def write_sample(design: Design, folder: Path) -> None:
    """Write a design into an existing folder. Each layer's file has the size of its box."""
    tags = design.dpi, design.profile
    write_png(folder / WHOLE, design.image, *tags)
    write_png(folder / BASE, design.background, *tags)
    layers = []
    for index, layer in enumerate(design.layers):
        name = f"layer_{index:02d}.png"
        write_png(folder / name, layer.pixels, *tags)
        width, height = size_of(layer.pixels)
        place = {"box": layer.box, "width_dst": width, "height_dst": height}
        kind = {"type": layer.kind} if layer.kind else {}
        layers.append({"layer_idx": index, "caption": layer.name, **kind, **place, "image_path": name})
    record = {
        "version": VERSION,
        "id": design.name.removeprefix("sample_"),
        "sample_dir": design.name,
        "width": design.size[0],
        "height": design.size[1],
        "whole_caption": design.caption,
        "base_caption": design.background_caption,
        "layer_count": len(layers),
        "layers": layers,
    }
    (folder / METADATA).write_text(to_json(record) + "\n")
