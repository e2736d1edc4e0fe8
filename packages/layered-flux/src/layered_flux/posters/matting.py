"""Running the matting network on one crop."""

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from layered_flux.designs.boxes import Box
from layered_flux.designs.design import KINDS
from layered_flux.designs.pictures import size_of
from layered_flux.posters.image_ops import resize
from layered_flux.posters.network_inputs import COORDINATES, MAX_ZOOM, Crop, cues_of
from layered_flux.posters.networks import LOGITS, Coarse, Matting
from layered_flux.posters.sampling import sample_at

TILE, HALO = 80, 8  # The fine stage runs on strips of square tiles, with a border for its receptive field.
MAX_STRIP = 4 * TILE  # A strip this wide stays in the processor's cache.
SIDE_MULTIPLE = 16  # The fine stage needs even sides, and each new shape costs its convolutions some setting up.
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


def _strips(logits: np.ndarray) -> list[Box]:
    """Return boxes that cover the tiles in which the coarse logits [H, W] are not certain.

    Neighbours in a row are joined, so that they share one border, and no strip reaches past the picture.
    """
    height, width = logits.shape
    strips = []
    for y in range(0, height, TILE):
        is_unsure = [np.abs(logits[y : y + TILE, x : x + TILE]).min() < CERTAIN for x in range(0, width, TILE)]
        changes = np.flatnonzero(np.diff([0, *is_unsure, 0]))  # In turn, where a run of such tiles starts and stops.
        for start, stop in TILE * changes.reshape(-1, 2):
            for x in range(start, stop, MAX_STRIP):
                strips.append((x, y, min(x + MAX_STRIP, stop, width), min(y + TILE, height)))
    return strips


def _sharpened(matting: Matting, crop: Crop, coarse: Coarse) -> Tensor:
    """Return the fine stage's logits [H, W]. Only the tiles in which the coarse stage is not certain are computed."""
    width, height = size_of(crop.pixels)
    logits = F.interpolate(coarse.coverage[None], (height, width), mode="bilinear")[0, 0]
    for x0, y0, x1, y1 in _strips(logits.cpu().numpy()):
        left, top = x0 - HALO, y0 - HALO
        right, bottom = (math.ceil(end / SIDE_MULTIPLE) * SIDE_MULTIPLE + HALO for end in (x1, y1))
        across = (torch.arange(left, right, device=logits.device) + 0.5) / width * 2 - 1
        down = (torch.arange(top, bottom, device=logits.device) + 0.5) / height * 2 - 1
        guide = sample_at(coarse.guide, torch.stack(torch.meshgrid(across, down, indexing="xy"), -1)[None])
        detail = torch.from_numpy(crop.detail((left, top, right, bottom))).to(logits.device)
        logits[y0:y1, x0:x1] = matting.fine(detail[None], guide)[0, HALO : HALO + y1 - y0, HALO : HALO + x1 - x0]
    return logits
