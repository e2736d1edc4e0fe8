"""Running the matting network on one crop."""

from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from layered_flux.designs.design import KINDS
from layered_flux.designs.pictures import size_of
from layered_flux.posters.image_ops import resize
from layered_flux.posters.network_inputs import COORDINATES, MAX_ZOOM, Crop, cues_of
from layered_flux.posters.networks import LOGITS, Coarse, Matting
from layered_flux.posters.sampling import sample_at

TILE, HALO = 80, 8  # The fine stage runs on square tiles, each with a border for its receptive field.
TILES_AT_ONCE = 4  # So few stay in the processor's cache.
CERTAIN = 6.0  # The fine stage skips a tile whose coarse logits all have at least this magnitude.


class Estimate(NamedTuple):
    """The matting network's prediction for a crop. The maps are uint8 [H, W], at the crop's size.

    Attributes:
        shadow: The alpha of the layer's drop shadow.
        quality: The soft IoU that the network expects its coverage to have.
    """

    coverage: np.ndarray
    shadow: np.ndarray
    kind: str
    opacity: float
    quality: float


@torch.inference_mode()
def estimate(matting: Matting, crop: Crop, sharp: bool = True) -> Estimate:
    """Return the network's estimate. Without `sharp` only the coarse stage runs, which is enough to find a box."""
    if crop.is_tall:
        found = estimate(matting, crop.transposed(), sharp)
        return found._replace(coverage=cv2.transpose(found.coverage), shadow=cv2.transpose(found.shadow))
    size, cues = size_of(crop.pixels), cues_of(crop)
    coarse = _averaged(matting, torch.from_numpy(cues).to(next(matting.parameters()).device))
    if sharp:
        zoom = (size[0] * size[1] / coarse.coverage.numel()) ** 0.5
        logits = _sharpened(matting, crop.scaled(MAX_ZOOM / zoom) if zoom > MAX_ZOOM else crop, coarse)
    else:
        logits = coarse.coverage[0]
    # A sigmoid never reaches 0 or 1, so it is stretched a little and clamped.
    coverage, shadow = ((1.04 * x.sigmoid() - 0.02).clamp(0, 1).cpu().numpy() for x in (logits, coarse.shadow[0]))
    coverage, shadow = (resize(cv2.convertScaleAbs(x, alpha=255), size) for x in (coverage, shadow))
    kind = KINDS[int(coarse.kinds.argmax())]
    return Estimate(coverage, shadow, kind, float(coarse.opacity.sigmoid()), float(coarse.quality.sigmoid()))


def _averaged(matting: Matting, cues: Tensor) -> Coarse:
    """Return the mean of the coarse stage over the four mirror images of a crop, which err in different places."""
    mirrors: list[list[int]] = [[], [-1], [-2], [-1, -2]]
    views = torch.stack([cues.flip([axis - 1 for axis in axes]) for axes in mirrors])
    views[..., COORDINATES] = cues[..., COORDINATES]  # The coordinate channels are not mirrored.
    found = matting.coarse(views)
    coverage, shadow = (
        torch.stack([view.flip(axes) for view, axes in zip(maps, mirrors, strict=True)]).mean(0, True)
        for maps in (found.coverage, found.shadow)
    )
    guide = found.guide[:1].clone()
    guide[:, LOGITS] = coverage
    kinds, opacity, quality = (x.mean(0, True) for x in (found.kinds, found.opacity, found.quality))
    return Coarse(coverage, shadow, kinds, opacity, quality, guide)


def _sharpened(matting: Matting, crop: Crop, coarse: Coarse) -> Tensor:
    """Return the fine stage's logits [H, W]. Only the tiles in which the coarse stage is not certain are computed."""
    width, height = size_of(crop.pixels)
    logits = F.interpolate(coarse.coverage[None], (height, width), mode="bilinear")[0, 0]
    rough = logits.cpu().numpy()
    corners = [(x, y) for y in range(0, height, TILE) for x in range(0, width, TILE)]
    corners = [(x, y) for x, y in corners if np.abs(rough[y : y + TILE, x : x + TILE]).min() < CERTAIN]
    steps = torch.arange(-HALO, TILE + HALO, device=logits.device) + 0.5
    offsets = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)  # A tile's pixel centres, from its corner.
    size = steps.new_tensor([width, height])
    for start in range(0, len(corners), TILES_AT_ONCE):
        batch = corners[start : start + TILES_AT_ONCE]
        details = np.stack([crop.detail((x - HALO, y - HALO, x + TILE + HALO, y + TILE + HALO)) for x, y in batch])
        places = (steps.new_tensor(batch)[:, None, None] + offsets) / size * 2 - 1
        guide = coarse.guide.expand(len(batch), -1, -1, -1)
        guide = sample_at(guide, places)
        tiles = matting.fine(torch.from_numpy(details).to(logits.device), guide)[:, HALO:-HALO, HALO:-HALO]
        for (x, y), tile in zip(batch, tiles, strict=True):
            logits[y : y + TILE, x : x + TILE] = tile[: height - y, : width - x]
    return logits
