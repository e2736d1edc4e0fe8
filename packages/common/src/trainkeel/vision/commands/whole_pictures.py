"""`reconstruct --full-size`, `encode` and `decode`: one file for each picture, at its own size. This needs torch."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import PIL.Image

from trainkeel.errors import RunError, UserError
from trainkeel.io.array_writer import write_npz
from trainkeel.io.arrays import open_npz
from trainkeel.io.atomic import PathLike, atomic_file, check_output
from trainkeel.io.json_text import parse_json
from trainkeel.logs.progress import Progress
from trainkeel.torch import Runtime
from trainkeel.vision.data.config import EIGHT_BIT
from trainkeel.vision.data.display import to_pixels
from trainkeel.vision.data.image_set import ImageSet
from trainkeel.vision.data.subsets import Subset
from trainkeel.vision.data.tiles import Size, TileCodec, decode_picture, encode_picture
from trainkeel.vision.formats.limits import MAX_PIXELS
from trainkeel.vision.metrics.similarity import psnr
from trainkeel.vision.sources.dispatch import without_built_in

FORMAT, VERSION = "trainkeel-codes", 1
Range = tuple[float, float]  # The stored values that -1 and 1 stand for.


def check_picture_folder(out: PathLike | None, inputs: Iterable[object]) -> Path:
    """Return `out` as a path, if it is a new or an empty folder."""
    if out is None or Path(out).suffix.lower() in (".png", ".npz"):
        raise UserError("each picture gets a file of its own, so --out must name a folder")
    folder = check_output(out, folder=True, inputs=without_built_in(inputs))
    if folder.exists() and (found := next(folder.iterdir(), None)):
        raise UserError(f"{folder} already holds {found.name}; choose a new or an empty folder")
    return folder


def reconstruct_pictures(
    codec: TileCodec, images: ImageSet, n: int | None, out: Path, runtime: Runtime
) -> dict[str, Any]:
    """Encode and decode at most `n` pictures whole, and write them. Return the means of `psnr` and `bits_per_pixel`."""
    if n is not None and n < 1:
        raise UserError(f"--n must be at least 1, got {n}")
    indices = Subset(images, n).indices.tolist()
    files = _file_names([images.item_name(index) for index in indices], _suffix(codec, images.intensity_range))

    def reconstruct(job: int) -> dict[str, float]:
        picture = images.whole(indices[job])
        codes = encode_picture(codec, picture)
        decoded = decode_picture(codec, codes, (picture.shape[1], picture.shape[2]))
        _write_picture(out / files[job], decoded, images.intensity_range)
        return {"psnr": float(psnr(picture[None], decoded[None])[0])} | _rate(codec, codes, picture)

    return {"data": images.name} | _run_jobs(reconstruct, len(files), "reconstructing", out, runtime)


def encode_pictures(codec: TileCodec, images: ImageSet, out: Path, runtime: Runtime) -> dict[str, Any]:
    """Write the codes of each picture to an .npz file of its own."""
    files = _file_names([images.item_name(index) for index in range(len(images))], ".npz")

    def encode(job: int) -> dict[str, float]:
        picture = images.whole(job)
        codes = encode_picture(codec, picture)
        if codes.dtype.kind == "i":
            codes = codes.astype(np.min_scalar_type(codes.max()))
        about = {"format": FORMAT, "version": VERSION, "size": picture.shape[1:], "model": codec.fingerprint}
        write_npz(out / files[job], "codes", len(codes), [codes], {"about": json.dumps(about)}, compress=True)
        return _rate(codec, codes, picture)

    return {"data": images.name} | _run_jobs(encode, len(files), "encoding", out, runtime)


def decode_pictures(codec: TileCodec, source: Path, limits: Range, out: Path, runtime: Runtime) -> dict[str, Any]:
    """Write the picture of a file that `encode_pictures` wrote, or of each such file below a folder."""
    found = (
        sorted(file for file in source.rglob("*.npz") if not file.name.startswith(".")) if source.is_dir() else [source]
    )
    if not found:
        raise UserError(f"{source} holds no .npz file of codes")
    for file in found:  # All are checked before a picture is written.
        _read_codes(codec, file)
    names = [file.relative_to(source).as_posix() if source.is_dir() else file.name for file in found]
    files = _file_names(names, _suffix(codec, limits))

    def decode(job: int) -> dict[str, float]:
        _write_picture(out / files[job], decode_picture(codec, *_read_codes(codec, found[job])), limits)
        return {}

    return _run_jobs(decode, len(files), "decoding", out, runtime)


def _run_jobs(
    work: Callable[[int], dict[str, float]], count: int, title: str, out: Path, runtime: Runtime
) -> dict[str, Any]:
    """Share the pictures among the ranks, and return their number and the means of what `work` returned."""
    runtime.gather(None)  # Every rank has found the folder empty before one of them writes to it.

    def own_share() -> list[dict[str, float]]:
        scores = []
        with Progress(title, count, 0, show=runtime.is_main) as progress:
            for job in range(runtime.rank, count, runtime.size):
                scores.append(work(job))
                progress.update(job + 1, "")
        return scores

    scores = [row for share in runtime.on_all(own_share) for row in share]
    return {"n": count, "path": out} | {name: float(np.mean([row[name] for row in scores])) for name in scores[0]}


def _rate(codec: TileCodec, codes: np.ndarray, picture: np.ndarray) -> dict[str, float]:
    if codec.bits_per_cell is None:
        return {}
    return {"bits_per_pixel": codes.shape[0] * codes.shape[1] * codec.bits_per_cell / picture[0].size}


def _read_codes(codec: TileCodec, file: Path) -> tuple[np.ndarray, Size]:
    with open_npz(file) as npz:
        about = parse_json(str(npz.read("about")), f"{file}/about") if "about" in npz else None
        match about:
            case {"format": str(kind), "version": int(version)} if kind == FORMAT and version > VERSION:
                raise UserError(f"{file} has format version {version}; this package reads up to {VERSION}")
            case {"format": str(kind), "size": [int(height), int(width)], "model": str(model)} if kind == FORMAT:
                codes = npz.read("codes")
            case _:
                raise UserError(f"{file} is not a file of codes from `encode`")
    if model != codec.fingerprint:
        raise UserError(f"{file} was encoded with other weights; name the same model, --checkpoint and --weights")
    if (
        min(height, width) < 1
        or height * width > MAX_PIXELS
        or codes.ndim != 3
        or codes.shape[:2] != codec.grid_of((height, width))
    ):
        raise UserError(f"{file}: codes of the shape {codes.shape} do not make a picture of {height}×{width}")
    codec.check(codes, str(file))
    return codes.astype(np.float32 if codes.dtype.kind == "f" else np.int64), (height, width)


def _suffix(codec: TileCodec, limits: Range) -> str:
    """A PNG cannot hold scientific values, or other numbers of channels."""
    return ".png" if limits == EIGHT_BIT and codec.shape[0] in (1, 3) else ".npy"


def _write_picture(path: Path, picture: np.ndarray, limits: Range) -> None:
    if not np.isfinite(picture).all():
        raise RunError(f"{path.name} would hold NaN or infinity; check the model's weights, or try run.precision=fp32")
    # Converting a band of rows at a time keeps the temporary arrays small.
    bands = np.array_split(picture, -(-picture.shape[1] // 256), axis=1)
    pixels = np.concatenate([to_pixels(band[None], limits)[0] for band in bands])
    with atomic_file(path) as file:
        if path.suffix == ".npy":
            np.save(file, pixels)
        else:
            PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG")


def _file_names(names: Sequence[str], suffix: str) -> list[str]:
    """Return a different relative path for each picture, as near to its own name as is safe."""

    def safe(name: str) -> PurePosixPath:
        if index := re.search(r"\[(\d+)\]$", name):  # A picture in an array has only its number.
            return PurePosixPath(f"{int(index[1]):06d}.item")
        return PurePosixPath(*(part for part in re.split(r"[/\\]", name) if part.strip(".")))

    paths = [safe(name) for name in names]
    short = [f"{path.with_suffix('')}{suffix}" for path in paths]
    # Some file systems ignore case, so two names that differ only in it count as one.
    uses = Counter(name.lower() for name in short)
    return [
        name if uses[name.lower()] == 1 else f"{path}-{i}{suffix}"
        for i, (name, path) in enumerate(zip(short, paths, strict=True))
    ]
