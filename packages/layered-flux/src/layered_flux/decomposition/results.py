"""Write and read the result folder of one picture, which has the original project's layout."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from layered_flux.decomposition.requests import META, NamedBox, read_boxes, with_default_names
from layered_flux.designs.boxes import FIRST_LAYER, Size
from layered_flux.designs.design import MAX_LAYERS, Design, Layer, trimmed
from layered_flux.designs.pictures import opaque, png_bytes, read_rgba, resized, write_png
from layered_flux.designs.sheets import contact_sheet
from layered_flux.formats.ora import write_ora
from layered_flux.formats.psd import write_psd
from layered_flux.formats.records import read_object
from layered_flux.page.writer import write_page
from trainkeel.checkpoints import MANIFEST, read_manifest, write_atomic_folder
from trainkeel.errors import UserError
from trainkeel.io import sha256, to_json
from trainkeel.vision.sources import SYSTEM_FILES

KIND = "layered-flux-result"
BOXES, MERGED, BACKGROUND, PAGE = "boxes.json", "merged.png", "background_rgba.png", "index.html"
FORMATS = ("png", "psd", "ora", "svg")


def layer_file(index: int) -> str:
    return f"layer_{index}_rgba.png"


def write_result(
    design: Design, boxes: Sequence[NamedBox], folder: Path, formats: Collection[str], request: dict[str, Any]
) -> None:
    """Write a result folder atomically. `request` is stored in it, to tell later whether it is up to date."""
    entries = [box.as_entry() for box in boxes]
    lines = ",\n".join(f"  {json.dumps(entry, ensure_ascii=False)}" for entry in entries)
    tight = replace(design, layers=tuple(map(trimmed, design.layers)))
    tags = design.dpi, design.profile

    def fill(new: Path) -> None:
        (new / META).write_text(to_json(_metadata(design) | {"request": request}) + "\n")
        (new / BOXES).write_text(f"[\n{lines}\n]\n", "utf-8")
        write_png(new / "origin.png", design.image, *tags)
        write_png(new / MERGED, design.merged, *tags)
        write_png(new / "contact_sheet.png", contact_sheet(design), profile=design.profile)
        background = png_bytes(design.background, *tags)
        write_page(tight, entries, folder.name, background, new / PAGE)
        if "png" in formats:
            write_png(new / "whole_image_rgba.png", opaque(design.image), *tags)
            (new / BACKGROUND).write_bytes(background)
            for index, layer in enumerate(design.layers):
                write_png(new / layer_file(index), layer.on_canvas(design.size), *tags)
        if "psd" in formats:
            write_psd(design, new / "layers.psd")
        if "ora" in formats:
            write_ora(design, new / "layers.ora")
        if "svg" in formats:
            from layered_flux.svg.document import write_svg  # Its tracer is slow to import.

            write_svg(design, new / "layers.svg")

    # A file manager leaves these caches in any folder that it shows. They would count as the user's own files, and the
    # whole earlier folder would be kept for them.
    for name in (".DS_Store", "Thumbs.db"):
        (folder / name).unlink(missing_ok=True)
    write_atomic_folder(folder, KIND, fill)


def _metadata(design: Design) -> dict[str, Any]:
    slots = [(0, 0, *design.size)] * FIRST_LAYER + design.boxes
    return {
        "boxes": slots,
        "num_layers": len(slots),
        "caption": design.caption,
        "source_size": max(design.size),
        "target_size": max(design.size),
        "names": [layer.name for layer in design.layers],
        "kinds": [layer.kind for layer in design.layers],
        "doubts": [layer.doubt for layer in design.layers],
    }


def read_doubts(folder: Path) -> list[str]:
    """Return `NAME: REASON` for each doubtful layer of one of our results."""
    meta = read_object(folder / META)
    return [f"{name}: {doubt}" for name, doubt in zip(meta["names"], meta.get("doubts", ()), strict=False) if doubt]


def earlier_request(folder: Path) -> dict[str, Any]:
    """Return the request stored in a result folder, or an empty dict if it holds no result of ours.

    The key `edited` says whether the user has changed the boxes, and `complete` whether all files are present.
    """
    kind, digests = read_manifest(folder) or ("", {})
    if kind != KIND or not (folder / META).is_file():
        return {}
    request = dict(read_object(folder / META).get("request", {}))
    # Boxes that were edited stay the user's own, even after a result has been made from them.
    boxes = folder / BOXES
    request["edited"] = boxes.is_file() and (sha256(boxes) != digests.get(BOXES) or request.get("edited", False))
    return request | {"complete": all((folder / name).is_file() for name in digests)}


def check_replaceable(folder: Path, boxes: Sequence[NamedBox], edited: bool) -> None:
    """Refuse to replace a folder that holds the user's work.

    Only our own untouched files may be replaced, and an edited boxes.json that the new result is made from.
    """
    if not folder.exists():
        return
    kind, ours = read_manifest(folder) or ("", {})
    for path in sorted(folder.iterdir()) if folder.is_dir() else [folder]:
        is_litter = path.name.lower() in (".ds_store", *SYSTEM_FILES) or path.name.startswith("._")
        if is_litter or (kind == KIND and path.name == MANIFEST):
            continue
        untouched = kind == KIND and path.is_file() and ours.get(path.name) == sha256(path)
        if path.name == BOXES:
            untouched = (untouched and not edited) or with_default_names(read_boxes(path)) == with_default_names(boxes)
        if not untouched:
            advice = "pass it as --boxes, move it" if path.name == BOXES else "move it"
            raise UserError(
                f"{path} is your own work, which a new result would replace; {advice} or choose another --out"
            )


def read_result(folder: Path, size: Size) -> Design:
    """Read the background and the layers of a result, ours or the original project's, scaled to `size`.

    Only the PNG files are read, so nothing that a result claims about itself affects its scores.
    """
    if not (folder / BACKGROUND).is_file():
        raise UserError(f"{folder} has no {BACKGROUND}; decompose with --format png")
    background, layers = read_rgba(folder / BACKGROUND), []
    count = sum(bool(re.fullmatch(r"layer_\d+_rgba\.png", path.name)) for path in folder.iterdir())
    if count > MAX_LAYERS:
        raise UserError(f"{folder} has more than the limit of {MAX_LAYERS:,} layers")
    for path in (folder / layer_file(index) for index in range(count)):  # A gap in the numbers is a missing file.
        pixels = read_rgba(path)
        if pixels.shape != background.shape:
            raise UserError(f"{path} does not have the size of {BACKGROUND}")
        layer = trimmed(Layer.at(resized(pixels, size), 0, 0))
        layers.append(replace(layer, pixels=layer.pixels.copy()))  # A view would keep the whole canvas in memory.
    return Design(resized(background, size), tuple(layers))
