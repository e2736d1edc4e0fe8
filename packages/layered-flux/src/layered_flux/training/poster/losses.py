"""The losses of the finder and of the matting network. Each is a vector with one value for each example."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from layered_flux.designs.design import KINDS
from layered_flux.posters.networks import Finder, Matting
from layered_flux.posters.sampling import sample_at
from layered_flux.training.poster.examples import LAYER_SLOTS, PATCHES, UNKNOWN


def _bce(logits: Tensor, target: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none")


def _soft_iou(a: Tensor, b: Tensor) -> Tensor:
    return (torch.minimum(a, b).sum((1, 2)) + 1) / (torch.maximum(a, b).sum((1, 2)) + 1)


def finder_losses(finder: Finder, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the losses [B] of the kinds, the boxes and the stacking order, on a batch of `DesignExamples.page`."""
    votes = finder(batch["page"])
    count, height, width = batch["owners"].shape
    owners = batch["owners"].flatten(1)  # [B, N], with LAYER_SLOTS for the background.
    is_layer, slots = owners < LAYER_SLOTS, owners.clamp(max=LAYER_SLOTS - 1)
    areas = torch.zeros(count, LAYER_SLOTS + 1, device=owners.device)
    areas = areas.scatter_add(1, owners, torch.ones_like(owners, dtype=areas.dtype))
    # Cells are weighted against their layer's area, so that a small layer counts nearly as much as a large one.
    weight = is_layer * areas.gather(1, owners).pow(-0.8)
    weight = weight / weight.sum(1, True).clamp(min=1e-6)

    # The kinds have a cross-entropy loss. For a layer of unknown kind, any class but the background is right.
    log_p = votes.kinds.flatten(1, 2).log_softmax(-1)
    kinds = torch.where(is_layer, batch["kinds"].gather(1, slots), len(KINDS))
    log_right = log_p.gather(-1, kinds.clamp(min=0)[..., None])[..., 0]
    log_right = torch.where(kinds == UNKNOWN, log_p[..., :-1].logsumexp(-1), log_right)

    # A box is given by the distances [B, N, 4] from a cell's centre to its four edges.
    axes = (torch.arange(length, device=owners.device) + 0.5 for length in (width, height))
    centres = torch.stack(torch.meshgrid(*axes, indexing="xy"), -1).flatten(0, 1)  # [N, 2]
    boxes = batch["boxes"].gather(1, slots[..., None].expand(-1, -1, 4))
    true = torch.cat([centres - boxes[..., :2], boxes[..., 2:] - centres], -1).clamp(min=-0.45)
    found = votes.distances.flatten(1, 2)

    def area(distances: Tensor) -> Tensor:
        sides = (distances[..., :2] + distances[..., 2:]).clamp(min=0.01)
        return sides[..., 0] * sides[..., 1]

    shared = area(torch.minimum(found, true))
    iou = shared / (area(found) + area(true) - shared)
    # Errors relative to the distance make the cells beside an edge place it exactly.
    edges = ((found + 2).log() - (true + 2).log()).abs().mean(-1)

    # The order has a ranking loss on the mean heights of each two layers that overlap and are both visible.
    heights = torch.zeros_like(areas).scatter_add(1, owners, votes.height.flatten(1)) / areas.clamp(min=1)
    heights, shows = heights[:, :-1], areas[:, :-1] > 0
    pairs = batch["under"] & shows[:, :, None] & shows[:, None]
    order = F.softplus(heights[:, :, None] - heights[:, None]) * pairs
    return {
        "kinds": -log_right.mean(1) - 0.4 * (log_right * weight).sum(1),
        "boxes": ((1 - iou + 2 * edges + 0.5 * _bce(votes.quality.flatten(1), iou.detach())) * weight).sum(1),
        "order": 0.3 * order.sum((1, 2)) / pairs.sum((1, 2)).clamp(min=1),
    }


def matting_losses(matting: Matting, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the losses [B] of both stages of the matting network, on a batch of `DesignExamples.layer`."""
    coarse = matting.coarse(batch["cues"])
    coverage, shadow = (batch["truth"] / 255).unbind(-1)
    iou = _soft_iou(coarse.coverage.sigmoid(), coverage)
    shade = _bce(coarse.shadow, shadow) + (coarse.shadow.sigmoid() - shadow).abs()

    places = batch["places"]  # [B, PATCHES, P, P, 2]
    guide = sample_at(coarse.guide, places.flatten(1, 2))
    guide = guide.unflatten(2, (PATCHES, -1)).transpose(1, 2).flatten(0, 1)
    logits = matting.fine(batch["details"].flatten(0, 1), guide).unflatten(0, (-1, PATCHES))
    truth = batch["fine_truth"] / 255
    fine = _bce(logits, truth) + 2 * (logits.sigmoid() - truth).abs()
    summary = F.cross_entropy(coarse.kinds, batch["kind"], reduction="none", ignore_index=UNKNOWN)
    summary = summary + 4 * _bce(coarse.opacity, batch["opacity"]) + 2 * _bce(coarse.quality, iou.detach())
    # Some layers cannot be told from the picture at all. Their large gradients are noise, so they count less.
    weight = 1 / (0.6 + 3 * (coarse.coverage.detach().sigmoid() - coverage).abs().mean((1, 2)) + 1 - iou.detach())
    return {
        "coverage": weight * (2 * _bce(coarse.coverage, coverage).mean((1, 2)) + 1 - iou),
        "shadow": 6 * (shade * (1 - coverage)).mean((1, 2)),
        "edges": 1.5 * weight.square() * fine.mean((1, 2, 3)),
        "summary": 0.15 * summary,
    }
