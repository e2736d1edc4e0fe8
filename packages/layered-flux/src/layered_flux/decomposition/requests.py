"""Read what there is to decompose: an image, a folder or a JSONL file, and the boxes that come with them."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from layered_flux.designs.boxes import checked_box
from layered_flux.designs.design import KINDS, MAX_LAYERS
from layered_flux.formats.digests import digest_of
from layered_flux.formats.records import LISTINGS, as_numbers, locate, read_object, read_records, text_at
from layered_flux.formats.samples import METADATA, WHOLE, Sample
from trainkeel.errors import UserError
from trainkeel.io import PathLike, parse_json, read_text
from trainkeel.vision.sources import READABLE, UNREADABLE, log_skipped, select_images, suffix, walk

log = logging.getLogger(__name__)
NOT_FLAT = ("psd", "psb", "ora", "npy")
MAX_BOX_BYTES = 2**20
MAX_NAME_BYTES = 200
META = "inference_meta.json"


class NamedBox(NamedTuple):
    box: tuple[float, float, float, float]
    name: str
    kind: str = ""

    def as_entry(self) -> dict[str, Any]:
        """Return the box as boxes.json holds it."""
        return {"box": self.box, "name": self.name} | ({"kind": self.kind} if self.kind else {})


@dataclass(frozen=True)
class Request:
    """One picture to decompose."""

    name: str  # The name of its result folder.
    image: Path
    boxes: Sequence[NamedBox] | None  # None if the boxes are still to be found.
    prompt: str = ""


def named_boxes(values: Any, where: str) -> list[NamedBox]:
    """Check and convert a list of [x0, y0, x1, y1], or of objects with `box` and optionally `name` and `kind`."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple):
        raise UserError(f"{where}: expected a list of [x0, y0, x1, y1], or of objects with box and name")
    if len(values) > MAX_LAYERS:
        raise UserError(f"{where}: there are more than the limit of {MAX_LAYERS:,} boxes")
    found = []
    for number, value in enumerate(values, 1):
        place = f"{where}, box {number}"
        entry = value if isinstance(value, dict) else {"box": value}
        if "box" not in entry:
            raise UserError(f"{place}: the key box is missing")
        box = as_numbers(entry["box"])
        x0, y0, x1, y1 = (int(v) if v == int(v) else float(v) for v in checked_box(box, None, place))
        kind = text_at(entry, "kind", place).lower()
        if kind not in ("", *KINDS):
            raise UserError(f"{place}: the kind {kind!r:.40} is unknown; expected one of {', '.join(KINDS)}")
        found.append(NamedBox((x0, y0, x1, y1), text_at(entry, "name", place), kind))
    return found


def read_boxes(path: PathLike) -> list[NamedBox]:
    """Read a JSON file of boxes."""
    return named_boxes(parse_json(read_text(path, MAX_BOX_BYTES), str(path), fold_keys=True), str(path))


def with_default_names(boxes: Sequence[NamedBox]) -> list[NamedBox]:
    """Give the name `Layer N` to each box that has neither a name nor a kind to be named after."""
    return [box if box.name or box.kind else box._replace(name=f"Layer {n}") for n, box in enumerate(boxes, 1)]


def safe_name(name: str) -> str:
    """Turn a name into a single path component that is valid, and not hidden, on any system."""
    name = re.sub(r'[\x00-\x1f\x7f/\\:*?"<>|\ud800-\udfff]|^\.|[. ]$', "_", unicodedata.normalize("NFC", name))
    if len(name.encode()) > MAX_NAME_BYTES:
        return f"{name.encode()[: MAX_NAME_BYTES - 9].decode(errors='ignore')}-{digest_of(name)[:8]}"
    return name or "_"


def folder_names(paths: Sequence[str], owns: Callable[[str, int], bool] = lambda name, index: False) -> list[str]:
    """Choose a distinct result folder for each relative path.

    A folder is named after the path without its extension. If two names clash, the extension is kept, and if they
    still clash, a digest is added.

    Args:
        paths: The relative paths of the pictures.
        owns: Whether a folder holds an earlier result of the path at an index. The path then keeps that folder.
    """
    known = (*READABLE, "psd", "psb", "ora")
    stems = [path.rpartition(".")[0] if suffix(path) in known else path for path in paths]
    choices = [
        [safe_name(name) for name in (stem, path, f"{path}-{digest_of(path)[:8]}")]
        for stem, path in zip(stems, paths, strict=True)
    ]
    kept_names: set[str] = set()
    for index, options in enumerate(choices):
        kept = next((name for name in options if name.casefold() not in kept_names and owns(name, index)), None)
        if kept:
            kept_names.add(kept.casefold())
            choices[index] = [kept] * len(options)
    names = [options[0] for options in choices]
    for fallback in (1, 2):
        counts = Counter(name.casefold() for name in names)
        names = [choices[i][fallback] if counts[name.casefold()] > 1 else name for i, name in enumerate(names)]
    return names


def read_requests(source: PathLike, image_dir: PathLike | None = None, out: PathLike | None = None) -> list[Request]:
    """Return the requests in `source`. A folder's pictures keep the names of their earlier results in `out`."""
    path = Path(source)
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if path.is_file() and suffix(path.name) in LISTINGS:
        return _listed(path, [Path(image_dir)] if image_dir else [path.parent, Path()])
    if image_dir:
        raise UserError("--image-dir is for a JSONL file of requests")
    if path.is_file() and suffix(path.name) in NOT_FLAT:
        raise UserError(f"{path} is no flat picture; export a PNG to decompose it")
    return _in_folder(path, out) if path.is_dir() else [Request(safe_name(path.stem), path, None)]


def _in_folder(root: Path, out: PathLike | None) -> list[Request]:
    """Return the requests in a folder. Sample folders bring their boxes and captions; results are passed over."""
    files = [name.rpartition("/") for name in walk(root)]
    results = {folder for folder, _, name in files if name == META}
    with_metadata = {folder for folder, _, name in files if name == METADATA}
    samples = with_metadata & {folder for folder, _, name in files if name == WHOLE}
    loose = ["".join(parts) for parts in files if parts[0] not in results | samples]
    if samples:
        loose = [name for name in loose if suffix(name) not in LISTINGS]
    # Layered files and arrays are left out. A picture in an unreadable format stays in, and fails on its own.
    for name in (name for name in loose if suffix(name) in NOT_FLAT):
        log.warning("%s is left out; export a flat PNG to decompose it", root / name)
    unreadable = [name for name in loose if suffix(name) in UNREADABLE - {*NOT_FLAT}]
    loose = [name for name in loose if suffix(name) not in (*NOT_FLAT, *UNREADABLE)]
    if (samples or unreadable) and not any(suffix(name) in READABLE for name in loose):
        log_skipped(sorted(loose), str(root))
        images = sorted(unreadable)
    else:
        images = select_images(loose, str(root)) + sorted(unreadable)
    pictures = [f"{folder}/{WHOLE}".lstrip("/") for folder in sorted(samples)] + images
    names = folder_names(
        [folder or root.resolve().name for folder in sorted(samples)] + images,
        lambda name, index: out is not None and _is_result_of(Path(out, name), root, pictures[index]),
    )
    sample_names, image_names = names[: len(samples)], names[len(samples) :]
    requests = []
    for name, folder in zip(sample_names, sorted(samples), strict=True):
        sample = Sample.open(root / folder)
        boxes = [NamedBox(entry.box, entry.caption) for entry in sample.entries]
        requests.append(Request(name, sample.folder / WHOLE, boxes, sample.caption))
    return requests + [Request(name, root / image, None) for name, image in zip(image_names, images, strict=True)]


def _is_result_of(folder: Path, root: Path, picture: str) -> bool:
    with suppress(UserError):  # There is no result, or a damaged one, which is reported when its picture is decomposed.
        match read_object(folder / META):
            # The end of the path is enough, since the pictures may have moved.
            case {"request": {"source": str(source)}}:
                return source.endswith(f"/{picture}") or source == str((root / picture).resolve())
    return False


def _listed(path: Path, roots: Sequence[Path]) -> list[Request]:
    """Return the requests of a JSONL file. Images are looked for in each of `roots` in turn."""
    requests = []
    seen: dict[str, str] = {}
    for where, record in read_records(path):
        file = text_at(record, "image", where)
        if not file:
            raise UserError(f"{where}: the key image is missing")
        image = locate(roots, file)
        name = safe_name(text_at(record, "sample_or_stem", where) or image.stem)
        if name.casefold() in seen:
            raise UserError(f"{where}: the result {name} is also that of {seen[name.casefold()]}; set sample_or_stem")
        seen[name.casefold()] = where.rpartition(", ")[2]
        for key, lookalike in (("bboxes", ".*box.*"), ("whole_caption", "caption|prompt")):
            others = [other for other in record if re.fullmatch(lookalike, other)]
            if others and key not in record:
                raise UserError(f"{where}: unknown key {others[0]}; did you mean {key}?")
        boxes = None if record.get("bboxes") is None else named_boxes(record["bboxes"], where)
        requests.append(Request(name, image, boxes, text_at(record, "whole_caption", where)))
    if not requests:
        raise UserError(f"{path} holds no requests")
    return requests
