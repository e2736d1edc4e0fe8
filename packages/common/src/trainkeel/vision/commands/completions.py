"""What the packages' `inpaint` commands share: all but the model's own way of filling a hole. This needs torch.

Shapes: n pictures, K completions of each, B images in a batch.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainkeel.errors import UserError
from trainkeel.io.array_writer import write_npz
from trainkeel.io.atomic import PathLike
from trainkeel.seeding import derive_seed
from trainkeel.torch import Runtime, in_turns
from trainkeel.vision.commands.output import check_image_file, finite_images, write_images
from trainkeel.vision.commands.picture_files import (
    check_picture_folder,
    file_names,
    picture_suffix,
    run_jobs,
    write_picture,
)
from trainkeel.vision.commands.reconstructions import check_reconstruct_request
from trainkeel.vision.commands.samples import seeded_batches
from trainkeel.vision.commands.stored import ImageModel
from trainkeel.vision.data.display import to_pixels
from trainkeel.vision.data.image_set import ImageSet
from trainkeel.vision.data.masks import Masks
from trainkeel.vision.data.subsets import Subset
from trainkeel.vision.data.tiles import Size, tile_starts

# Takes images [B, C, H, W] whose holes hold a smooth first guess, and the holes as bool [B, 1, H, W]. Returns images.
Complete = Callable[[Tensor, Tensor, torch.Generator], Tensor]
SHEET_PICTURES = 16  # The default number of pictures for a .png.
MAX_COMPLETIONS = 1024
SEAM_DECAY = 0.8


@dataclass(frozen=True, kw_only=True)
class Inpainting:
    """The arguments of `inpaint` that mean the same in every package."""

    out: PathLike | None
    mask: object
    source: object | None
    split: str | None
    n: int | None
    completions: int
    full_size: bool
    seed: int


def inpaint_images(
    stored: ImageModel[Any],
    runtime: Runtime,
    request: Inpainting,
    complete: Complete,
    check_shape: Callable[[ImageSet], object],
) -> dict[str, Any]:
    """Complete pictures across the ranks, and write the completions or return them.

    Args:
        stored: The model, for its data and its batch size.
        runtime: The ranks that share the work.
        request: What the user has asked for.
        complete: The model's way of filling holes.
        check_shape: Raises a `UserError` for images that the model does not take.

    Returns:
        `data`, `n`, `completions`, `seed`, and `path` or, without `out`, the pixels [n, K, H, W, C] as `images`.
    """
    out = _check_request(request, [request.source, request.mask, *stored.inputs])
    is_sheet = out is not None and out.suffix.lower() == ".png"
    opened = stored.open_whole if request.full_size else stored.open_split
    images = opened(request.source, request.split)
    check_shape(images)
    indices = Subset(images, request.n or (SHEET_PICTURES if is_sheet else None)).indices.tolist()
    masks = Masks(request.mask, images, indices, stored.config.data, request.full_size)
    filler, count = _Filler(complete, runtime), request.completions
    results = {"data": images.name, "n": len(indices), "completions": count, "seed": request.seed}
    if request.full_size:
        assert out is not None
        _write_whole(filler, images, indices, masks, request, out)
        return results | {"path": out}

    check_image_file(out, len(indices) * (count + 2), images.shape)
    pictures = max(1, stored.config.eval.batch_size // count)
    batches = _rows(filler, images, indices, masks, request, pictures)
    rows = finite_images(in_turns(batches, len(indices), runtime, "completing"), "completions")
    limits = images.intensity_range
    pixels = (np.stack([to_pixels(row[2:], limits) for row in chunk]) for chunk in rows)
    if out is None:
        return results | {"images": np.concatenate(list(pixels))}
    if is_sheet:
        cells = (chunk.reshape(-1, *images.shape) for chunk in rows)
        runtime.stream_to_main(cells, lambda x: write_images(out, x, len(indices) * (count + 2), count + 2, limits))
    else:
        names = [images.item_name(index) for index in indices]
        runtime.stream_to_main(pixels, lambda x: write_npz(out, "arr_0", len(indices), x, {"names": names}))
    return results | {"path": out}


def _check_request(request: Inpainting, inputs: Iterable[object]) -> Path | None:
    if not 1 <= request.completions <= MAX_COMPLETIONS:
        raise UserError(f"--completions must be from 1 to {MAX_COMPLETIONS}, got {request.completions}")
    if not request.full_size and request.out is not None and not Path(request.out).suffix:
        raise UserError(f"--out {request.out}: name a .png or an .npz, or add --full-size to write a folder")
    file = check_reconstruct_request(None if request.full_size else request.out, request.n, inputs)
    return check_picture_folder(request.out, inputs) if request.full_size else file


@dataclass(frozen=True)
class _Filler:
    """Runs a model's `complete`, such that it neither sees a hidden pixel nor changes a known one."""

    complete: Complete
    runtime: Runtime

    def batch(self, images: Tensor, hidden: Tensor, generator: torch.Generator) -> Tensor:
        """Complete images [B, C, H, W] of the model's size."""
        images, hidden = images.to(self.runtime.device), hidden.to(self.runtime.device)
        guess = extend_known(images, hidden)
        with torch.no_grad(), self.runtime.autocast():
            filled = self.complete(guess, hidden, generator)
        # The model's error on the known pixels fades into the hole, so that no step shows along its edge.
        filled = filled.float().clamp(-1, 1)
        filled += extend_known(images - filled, hidden, SEAM_DECAY)
        return torch.where(hidden, filled.clamp(-1, 1), images).cpu()

    def picture(self, picture: np.ndarray, hidden: np.ndarray, tile: Size, generator: torch.Generator) -> np.ndarray:
        """Complete a picture [C, H, W] of any size. Tiles overlap by half, and each takes the earlier ones as known."""
        height, width = hidden.shape
        padding = [(0, max(0, tile[0] - height)), (0, max(0, tile[1] - width))]
        canvas = torch.from_numpy(np.pad(picture, [(0, 0), *padding], mode="edge"))
        unknown = torch.from_numpy(np.pad(hidden, padding, mode="edge"))
        for y, x in product(*map(tile_starts, unknown.shape, tile)):
            rows, columns = slice(y, y + tile[0]), slice(x, x + tile[1])
            if (hole := unknown[rows, columns]).any():
                canvas[:, rows, columns] = self.batch(canvas[None, :, rows, columns], hole[None, None], generator)[0]
                unknown[_settled(rows, unknown.shape[0]), _settled(columns, unknown.shape[1])] = False
        return canvas[:, :height, :width].numpy()


def _settled(tile: slice, length: int) -> slice:
    """Leave a tile's last quarter along an axis to the next tile, which also sees the known pixels beyond it."""
    return tile if tile.stop == length else slice(tile.start, tile.stop - (tile.stop - tile.start) // 4)


def extend_known(images: Tensor, hidden: Tensor, decay: float = 1.0) -> Tensor:
    """Fill the holes of images [B, C, H, W] from their edges. Each ring is the mean of its neighbours times `decay`."""
    known = (~hidden).to(images.dtype)
    images = images * known
    for _ in range(max(images.shape[2:])):
        weight = F.avg_pool2d(known, 3, 1, 1)
        images = torch.lerp(decay * F.avg_pool2d(images, 3, 1, 1) / weight.clamp(min=1e-3), images, known)
        known = (weight > 0).to(images.dtype)
    return images


def _rows(
    filler: _Filler, images: ImageSet, indices: list[int], masks: Masks, request: Inpainting, pictures: int
) -> Iterator[Tensor]:
    """Yield this rank's batches [pictures, 2 + K, C, H, W]: each picture, it with a grey hole, and its completions."""
    size, count = (images.shape[1], images.shape[2]), request.completions
    for rows, generator in seeded_batches(len(indices), request.seed, pictures, filler.runtime):
        x = torch.from_numpy(images.load_batch(np.array(indices[rows]))["images"])
        hidden = torch.from_numpy(np.stack([masks.hidden(index, size) for index in indices[rows]]))[:, None]
        filled = filler.batch(x.repeat_interleave(count, 0), hidden.repeat_interleave(count, 0), generator)
        yield torch.cat([x[:, None], x.masked_fill(hidden, 0)[:, None], filled.unflatten(0, (-1, count))], 1)


def _write_whole(
    filler: _Filler, images: ImageSet, indices: list[int], masks: Masks, request: Inpainting, out: Path
) -> None:
    """Write each completion of each picture to a file of its own, NAME-1.png to NAME-K.png."""
    suffix = picture_suffix(images.shape[0], images.intensity_range)
    stems = file_names([images.item_name(index) for index in indices], "")

    def complete(job: int) -> dict[str, float]:
        place, number = divmod(job, request.completions)
        picture = images.whole(indices[place])
        hidden = masks.hidden(indices[place], (picture.shape[1], picture.shape[2]))
        generator = torch.Generator().manual_seed(derive_seed(request.seed, "completion", place, number))
        filled = filler.picture(picture, hidden, (images.shape[1], images.shape[2]), generator)
        write_picture(out / f"{stems[place]}-{number + 1}{suffix}", filled, images.intensity_range)
        return {}

    run_jobs(complete, len(indices) * request.completions, "completing", out, filler.runtime)
