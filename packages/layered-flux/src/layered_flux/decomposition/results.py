"""The result folder of one picture, in the original's layout."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layered_flux.boxes import FIRST_LAYER, Box, checked_box, snap
from layered_flux.data.ora import write_ora
from layered_flux.data.psd import write_psd
from layered_flux.data.records import read_object
from layered_flux.decomposition.requests import META, NamedBox, read_boxes, with_names
from layered_flux.design import Design, Layer
from layered_flux.pictures import opaque, read_rgba, size_of, write_png
from layered_flux.sheets import contact_sheet
from trainkeel.errors import UserError
from trainkeel.files import sha256, to_json
from trainkeel.sealed import MANIFEST, read_manifest, write_sealed
from trainkeel.vision.listing import SYSTEM_FILES

KIND, BOXES, MERGED = "layered-flux-result", "boxes.json", "merged.png"
FORMATS = ("png", "psd", "ora")
DOCUMENTS = {"psd": write_psd, "ora": write_ora}


def layer_file(index: int) -> str:
    return f"layer_{index}_rgba.png"


def write_result(
    design: Design, boxes: Sequence[NamedBox], folder: Path, formats: Collection[str], request: dict[str, Any]
) -> None:
    """Write the folder, whole or not at all. `request` is kept in it, to tell later whether it is up to date."""
    names, side = [layer.name for layer in design.layers], max(design.size)
    slots = [(0, 0, *design.size)] * FIRST_LAYER + design.boxes
    meta = {
        "boxes": slots,
        "num_layers": len(slots),
        "caption": design.caption,
        "source_size": side,
        "target_size": side,
    }
    entries = (
        json.dumps({"box": box, "name": name}, ensure_ascii=False) for (box, _), name in zip(boxes, names, strict=True)
    )

    def fill(new: Path) -> None:
        (new / META).write_text(to_json(meta | {"names": names, "request": request}) + "\n")
        (new / BOXES).write_text("[\n" + ",\n".join(f"  {entry}" for entry in entries) + "\n]\n", "utf-8")
        write_png(new / "origin.png", design.image)
        write_png(new / MERGED, design.merged)
        write_png(new / "contact_sheet.png", contact_sheet(design))
        if "png" in formats:
            write_png(new / "whole_image_rgba.png", opaque(design.image))
            write_png(new / "background_rgba.png", design.background)
            for index, layer in enumerate(design.layers):
                write_png(new / layer_file(index), layer.on_canvas(design.size))
        for kind in DOCUMENTS.keys() & formats:
            DOCUMENTS[kind](design, new / f"layers.{kind}")

    write_sealed(folder, KIND, fill)


def earlier_request(folder: Path) -> dict[str, Any]:
    """What the result in this folder was asked for; empty if there is none of ours."""
    manifest = read_manifest(folder)
    if manifest is None or manifest[0] != KIND or not (folder / META).is_file():
        return {}
    request = dict(read_object(folder / META).get("request", {}))
    # Boxes that were edited stay the user's own, also once a result has been made from them.
    changed = (folder / BOXES).is_file() and sha256(folder / BOXES) != manifest[1].get(BOXES)
    request["edited"] = (folder / BOXES).is_file() and (changed or request.get("edited", False))
    return request | {"complete": all((folder / name).is_file() for name in manifest[1])}


def check_replaceable(folder: Path, boxes: Sequence[NamedBox], edited: bool) -> None:
    """Refuse to replace anything but our own untouched files, and edited boxes that the new result is made from."""
    if not folder.exists():
        return
    kind, ours = read_manifest(folder) or ("", {})
    for path in sorted(folder.iterdir()) if folder.is_dir() else [folder]:
        is_litter = path.name.lower() in (".ds_store", *SYSTEM_FILES) or path.name.startswith("._")
        if is_litter or (kind == KIND and path.name == MANIFEST):
            continue
        untouched = kind == KIND and path.is_file() and ours.get(path.name) == sha256(path)
        if path.name == BOXES:
            untouched = (untouched and not edited) or with_names(read_boxes(path)) == list(boxes)
        if not untouched:
            advice = "pass it as --boxes, move it" if path.name == BOXES else "move it"
            raise UserError(
                f"{path} is your own work, which a new result would replace; {advice} or choose another --out"
            )


def read_result(folder: Path, count: int) -> tuple[Design, list[Box] | None, np.ndarray]:
    """A result with `count` layers, ours or the original's: its layers, their boxes if it says, and merged.png."""
    if (folder / layer_file(count)).exists():
        raise UserError(f"{folder} has more layers than the truth's {count}")
    merged, layers = read_rgba(folder / MERGED), []
    for path in (folder / layer_file(index) for index in range(count)):
        layers.append(Layer.at(read_rgba(path), 0, 0))
        if layers[-1].pixels.shape != merged.shape:
            raise UserError(f"{path} does not have the size of {MERGED}")
    boxes = read_object(folder / META).get("boxes") if (folder / META).exists() else None
    if boxes is not None:
        if not isinstance(boxes, list) or len(boxes) != FIRST_LAYER + count:
            raise UserError(f"{folder / META}: expected boxes for the whole picture, the background and {count} layers")
        size = size_of(merged)
        boxes = [snap(checked_box(box, size, str(folder / META)), size, 1) for box in boxes[FIRST_LAYER:]]
    return Design(merged, tuple(layers)), boxes, merged
