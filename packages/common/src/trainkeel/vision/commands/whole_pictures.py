"""`reconstruct --full-size`, `encode` and `decode`: one file for each picture, at its own size. This needs torch."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.errors import UserError
from trainkeel.io.array_writer import write_npz
from trainkeel.io.arrays import open_npz
from trainkeel.io.json_text import parse_json
from trainkeel.torch import Runtime
from trainkeel.vision.commands.picture_files import Range, file_names, picture_suffix, run_jobs, write_picture
from trainkeel.vision.data.image_set import ImageSet
from trainkeel.vision.data.subsets import Subset
from trainkeel.vision.data.tiles import Size, TileCodec, decode_picture, encode_picture
from trainkeel.vision.formats.limits import MAX_PIXELS
from trainkeel.vision.metrics.similarity import MAX_PSNR

FORMAT, VERSION = "trainkeel-codes", 1


def reconstruct_pictures(
    codec: TileCodec, images: ImageSet, n: int | None, out: Path, runtime: Runtime
) -> dict[str, Any]:
    """Encode and decode at most `n` pictures whole, and write them. Return the means of `psnr` and `bits_per_pixel`."""
    if n is not None and n < 1:
        raise UserError(f"--count must be at least 1, got {n}")
    indices = Subset(images, n).indices.tolist()
    files = file_names(
        [images.item_name(index) for index in indices], picture_suffix(codec.shape[0], images.intensity_range)
    )

    def reconstruct(job: int) -> dict[str, float]:
        picture = images.whole(indices[job])
        codes = encode_picture(codec, picture)
        decoded = decode_picture(codec, codes, (picture.shape[1], picture.shape[2]))
        write_picture(out / files[job], decoded, images.intensity_range)
        return {"psnr": _psnr(picture, decoded)} | _rate(codec, codes, picture)

    return {"data": images.name} | run_jobs(reconstruct, len(files), "reconstructing", out, runtime)


def encode_pictures(codec: TileCodec, images: ImageSet, out: Path, runtime: Runtime) -> dict[str, Any]:
    """Write the codes of each picture to an .npz file of its own."""
    files = file_names([images.item_name(index) for index in range(len(images))], ".npz")

    def encode(job: int) -> dict[str, float]:
        picture = images.whole(job)
        codes = encode_picture(codec, picture)
        if codes.dtype.kind == "i":
            codes = codes.astype(np.min_scalar_type(codes.max()))
        about = {"format": FORMAT, "version": VERSION, "size": picture.shape[1:], "model": codec.fingerprint}
        write_npz(out / files[job], "codes", len(codes), [codes], {"about": json.dumps(about)}, compress=True)
        return _rate(codec, codes, picture)

    return {"data": images.name} | run_jobs(encode, len(files), "encoding", out, runtime)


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
    files = file_names(names, picture_suffix(codec.shape[0], limits))

    def decode(job: int) -> dict[str, float]:
        write_picture(out / files[job], decode_picture(codec, *_read_codes(codec, found[job])), limits)
        return {}

    return run_jobs(decode, len(files), "decoding", out, runtime)


def _psnr(picture: np.ndarray, decoded: np.ndarray) -> float:
    """Return the PSNR of a picture [C, H, W]. The general function's float64 copies would double the peak memory."""
    error = np.mean([np.square((a - b) / 2).mean(dtype=np.float64) for a, b in zip(picture, decoded, strict=True)])
    return float(-10 * np.log10(max(error, 10 ** (-MAX_PSNR / 10))))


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
