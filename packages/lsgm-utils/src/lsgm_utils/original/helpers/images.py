"""A data loader's batches on their way into a VAE, and images on their way to a log."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lsgm_utils.data.pixels import change_bit_length, symmetrize_image_data
from lsgm_utils.diffusion.spread import largest_squared_distance
from lsgm_utils.probability.tensors import per_row
from trainkeel.torch import evaluating


def common_x_operations(x: Any, num_x_bits: int) -> Tensor:
    """A batch in [0, 1], or a list or tuple that starts with one, as `num_x_bits` in [−1, 1]; on CUDA if present."""
    images: Tensor = x[0] if isinstance(x, list | tuple) else x
    if images.is_cpu and torch.cuda.is_available():
        images = images.cuda()
    return symmetrize_image_data(change_bit_length(images, num_x_bits))


def normalize_symmetric(images: Tensor) -> Tensor:
    """Each image over its largest absolute value plus 0.001."""
    return images / per_row(images.flatten(1).abs().amax(1) + 1e-3, images)


def tile_image(batch_image: Tensor, n: int, m: int | None = None) -> Tensor:
    """[n·m, C, H, W] as one picture [C, n·H, m·W], row by row; m defaults to n."""
    m = n if m is None else m
    if batch_image.ndim != 4 or min(n, m) < 1 or len(batch_image) != n * m:
        raise ValueError(f"a grid of {n}×{m} needs images [{n * m}, C, H, W], got {list(batch_image.shape)}")
    _, channels, height, width = batch_image.shape
    return (
        batch_image.reshape(n, m, channels, height, width)
        .permute(2, 0, 3, 1, 4)
        .reshape(channels, n * height, m * width)
    )


def set_vesde_sigma_max(args: Any, vae: nn.Module, train_queue: Any, logging: Any, is_distributed: bool) -> Any:
    """Set `args.sigma2_max` to the largest squared distance between the latents of all ranks' images.

    The latents are the third result of `vae(x)`.
    """
    rows, parameter = [], next(vae.parameters(), None)
    with evaluating(vae):
        for batch in train_queue:
            x = common_x_operations(batch, getattr(args, "num_x_bits", 8))
            latents = vae(x if parameter is None else x.to(parameter.device))[2]
            rows.append(torch.cat([z.flatten(1) for z in latents], 1).cpu())
    if is_distributed:
        of_ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(of_ranks, rows)
        rows = [part for parts in of_ranks for part in parts]
    if not rows:
        raise ValueError("train_queue holds no images")
    args.sigma2_max = largest_squared_distance(
        torch.cat(rows).to(rows[0].device if parameter is None else parameter.device)
    )
    logging.info("sigma2_max is set to %s, the largest squared distance between latents", args.sigma2_max)
    return args
