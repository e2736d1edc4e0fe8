"""The designs and the noise of a step. Both depend only on the seed and the step, not on the number of ranks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from layered_flux.config import TrainConfig
from layered_flux.models.inputs import Example, Inputs, collate, padded
from layered_flux.models.model import LayeredFlux
from trainkeel.seeding import batch_at, derive_seed
from trainkeel.torch import to_device


class Batch(NamedTuple):
    clean: Tensor  # [B, N, C]
    noise: Tensor  # [B, N, C]
    sigma: Tensor  # [B]
    inputs: Inputs


def batch_indices(
    step: int, config: TrainConfig, count: int, lengths: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of a step's designs, and a seed for each.

    Given the token counts in `lengths`, the designs of `data.sort_window` consecutive steps are grouped into batches of
    similar length, to reduce padding. Those batches are visited in random order.
    """
    size, window, seed = config.batch_size, config.data.sort_window, config.run.seed
    group, step_in_group = divmod(step - 1, window)
    indices, seeds = batch_at(group + 1, size * window, count, seed)
    if lengths is None or window == 1:
        return indices, seeds
    batch = np.random.default_rng(derive_seed(seed, "window", group)).permutation(window)[step_in_group]
    chosen = np.argsort(lengths[indices], kind="stable").reshape(window, size)[batch]
    return indices[chosen], seeds[chosen]


def noisy_batch(examples: Sequence[Example], seeds: np.ndarray, config: TrainConfig, model: LayeredFlux) -> Batch:
    """Pad the examples into a batch on the model's device. Each seed decides a σ, the noise and the colour order."""
    augmented, noises, sigmas = [], [], []
    for example, seed in zip(examples, seeds.tolist(), strict=True):
        rng, shape = np.random.default_rng(seed), example["tokens"].shape
        level = 0 if rng.random() < config.noise.pure else rng.integers(config.noise.levels)
        sigmas.append(model.schedule.sigmas(shape[0], config.noise.levels)[level])
        noises.append(torch.from_numpy(rng.standard_normal(shape, np.float32)))
        if config.data.shuffle_colours:
            order = rng.permutation(3)
            example = example | {key: _recoloured(example[key], order, model.codec.grid) for key in ("tokens", "image")}
        augmented.append(example)
    device, sampling = model.device, config.sampling
    clean = padded([example["tokens"] for example in augmented], device).float()
    inputs = collate(augmented, device, sampling.guidance, sampling.adapter_scale)
    return Batch(clean, padded(noises, device), to_device(torch.tensor(sigmas), device), inputs)


def _recoloured(tokens: Tensor, order: np.ndarray, grid: int) -> Tensor:
    """Permute the first three channels of tokens [N, channels·grid²]."""
    planes = tokens.numpy().reshape(len(tokens), -1, grid**2)
    return torch.from_numpy(planes.take([*order, *range(3, planes.shape[1])], 1).reshape(len(tokens), -1))
