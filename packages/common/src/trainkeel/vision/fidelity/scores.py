"""Precision and recall (Kynkäänniemi et al., 2019), and the Inception Score (Salimans et al., 2016)."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.special import rel_entr, softmax
from torch import Tensor

from trainkeel.torch.evaluation import exact_float32

NEIGHBOURS = 3
BLOCK = 2048  # Distances are computed between so many rows of each set at a time.
SPLIT = 5000  # The Inception Score is averaged over splits of so many images.
ROUNDING = 2e-6  # The error of a squared distance in float32, relative to the squared lengths.


def inception_score(logits: np.ndarray, split: int = SPLIT) -> float:
    """Return exp of the mean KL(p(y|x) ‖ p(y)), averaged over consecutive splits of the logits [n, K]."""
    scores = []
    for start in range(0, len(logits), split):
        probabilities = softmax(logits[start : start + split].astype(np.float64), axis=1)
        scores.append(np.exp(rel_entr(probabilities, probabilities.mean(0)).sum(1).mean()))
    return float(np.mean(scores))


def precision_recall(
    samples: np.ndarray, reference: np.ndarray, device: torch.device, block: int = BLOCK
) -> tuple[float, float]:
    """Return the share of samples inside a ball of the reference, and of the reference inside one of the samples.

    Each row of the features [n, D] has a ball that reaches its third-nearest neighbour in its own set.
    """
    # Distances come from dot products, which lose digits far from the origin.
    centre = reference.mean(0, dtype=np.float64).astype(np.float32)
    fake, real = (
        torch.from_numpy((x - centre).astype(np.float32, copy=False)).to(device) for x in (samples, reference)
    )
    with exact_float32(device):
        fake_radii, real_radii = _squared_radii(fake, block), _squared_radii(real, block)
        precise, recalled = (torch.zeros(len(x), dtype=torch.bool, device=device) for x in (fake, real))
        for rows, columns, distances in _squared_distances(fake, real, block):
            precise[rows] |= (distances <= real_radii[None, columns]).any(1)
            recalled[columns] |= (distances <= fake_radii[rows, None]).any(0)
    return int(precise.sum()) / len(fake), int(recalled.sum()) / len(real)


def _squared_radii(points: Tensor, block: int) -> Tensor:
    """Return the squared radius of each point's ball, [n]."""
    nearest = points.new_full((len(points), NEIGHBOURS + 1), torch.inf)  # The first is the point itself.
    for rows, _, distances in _squared_distances(points, points, block):
        nearest[rows] = torch.cat([nearest[rows], distances], 1).topk(NEIGHBOURS + 1, largest=False).values
    # Among copies of one image the radius is 0, and rounding alone would decide whether another copy is inside.
    return nearest[:, -1] + ROUNDING * points.square().sum(1)


def _squared_distances(a: Tensor, b: Tensor, block: int) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the matrix of squared distances between the rows of `a` and `b` in blocks, with their positions."""
    lengths_a, lengths_b = a.square().sum(1), b.square().sum(1)
    for rows in (slice(start, start + block) for start in range(0, len(a), block)):
        for columns in (slice(start, start + block) for start in range(0, len(b), block)):
            lengths = lengths_a[rows, None] + lengths_b[None, columns]
            yield rows, columns, lengths.addmm_(a[rows], b[columns].T, alpha=-2).clamp_(min=0)
