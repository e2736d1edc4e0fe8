"""Preparing a data loader's batches for a VAE, and images for a log."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lsgm_utils.data.pixels import change_bit_length, symmetrize_image_data
from lsgm_utils.diffusion.max_distance import largest_squared_distance
from lsgm_utils.probability.tensors import per_row
from trainkeel.torch import evaluating


def common_x_operations(x: Any, num_x_bits: int) -> Tensor:
    """Turn a data loader's batch into a VAE's input.

    Args:
        x: Images in [0, 1], or a list or tuple that starts with them.
        num_x_bits: The bit depth to reduce them to.

    Returns:
        The images in [−1, 1], on CUDA if it is available.
    """
    images: Tensor = x[0] if isinstance(x, list | tuple) else x
    if images.is_cpu and torch.cuda.is_available():
        images = images.cuda()
    return symmetrize_image_data(change_bit_length(images, num_x_bits))


def normalize_symmetric(images: Tensor) -> Tensor:
    """Scale each image into [−1, 1] for display.

    Args:
        images: The images, [B, ...].

    Returns:
        Each image divided by its largest absolute value plus 0.001.
    """
    return images / per_row(images.flatten(1).abs().amax(1) + 1e-3, images)


def tile_image(batch_image: Tensor, n: int, m: int | None = None) -> Tensor:
    """Arrange images in a grid, row by row.

    Args:
        batch_image: The images, [n·m, C, H, W].
        n: The number of rows.
        m: The number of columns. It defaults to `n`.

    Returns:
        One picture, [C, n·H, m·W].

    Raises:
        ValueError: If the images do not fill the grid exactly.
    """
    m = n if m is None else m
    if batch_image.ndim != 4 or min(n, m) < 1 or len(batch_image) != n * m:
        raise ValueError(f"a grid of {n}×{m} needs images [{n * m}, C, H, W], got {list(batch_image.shape)}")
    rows = [torch.cat(row.unbind(), 2) for row in batch_image.split(m)]
    return torch.cat(rows, 1)


def set_vesde_sigma_max(args: Any, vae: nn.Module, train_queue: Any, logging: Any, is_distributed: bool) -> Any:
    """Set the VE SDE's largest variance to the largest squared distance between the latents of training images.

    Args:
        args: The original's arguments. Their `sigma2_max` is set in place.
        vae: A module whose third result is the list of latents.
        train_queue: A data loader of images in [0, 1].
        logging: An object whose `info` method is told the value.
        is_distributed: Whether to include the images of all ranks.

    Returns:
        `args`.

    Raises:
        ValueError: If there are no images.
    """
    device = next((parameter.device for parameter in vae.parameters()), None)
    rows = []
    with evaluating(vae):
        for batch in train_queue:
            x = common_x_operations(batch, getattr(args, "num_x_bits", 8))
            latents = vae(x.to(device))[2]
            rows.append(torch.cat([z.flatten(1) for z in latents], 1).cpu())
    if is_distributed:
        of_ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(of_ranks, rows)
        rows = [part for parts in of_ranks for part in parts]
    if not rows:
        raise ValueError("train_queue holds no images")
    args.sigma2_max = largest_squared_distance(torch.cat(rows).to(device))
    logging.info("sigma2_max is set to %s, the largest squared distance between latents", args.sigma2_max)
    return args
