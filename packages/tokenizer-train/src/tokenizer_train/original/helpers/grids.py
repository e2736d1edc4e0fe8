"""Saving a batch of images as one figure for a paper."""

import math
from pathlib import Path

import PIL.Image
import torch
from torch import Tensor

from trainkeel.io import PathLike, atomic_file

COLUMNS, BORDER = 8, 2


def save_tensor_image_png_pdf(tensor: Tensor, png_path: PathLike, dpi: float = 300.0) -> None:
    """Write a grid of images, eight to a row on black, as a PNG and as a PDF of the same name.

    Args:
        tensor: Images in [0, 1], [N, C, H, W], where C is 1, 3 or 4. A single image gets no border.
        png_path: The PNG file to write.
        dpi: The resolution, which sets the size of the PDF's page.

    Raises:
        ValueError: If the tensor is empty or has another shape.
    """
    images = tensor[(None,) * (4 - tensor.ndim)]  # Missing batch and channel axes are added.
    if images.ndim != 4 or images.shape[1] not in (1, 3, 4) or not images.numel():
        raise ValueError(f"expected images [N, 1|3|4, H, W], got the shape {list(tensor.shape)}")
    pixels = (images.detach().float().nan_to_num().clamp(0, 1) * 255 + 0.5).to(torch.uint8).cpu()
    count, channels, height, width = pixels.shape
    border = BORDER if count > 1 else 0
    columns = min(count, COLUMNS)
    x_step, y_step = width + border, height + border
    size = columns * x_step + border, math.ceil(count / columns) * y_step + border
    sheet = PIL.Image.new("RGBA" if channels == 4 else "RGB", size)
    for index, image in enumerate(pixels.permute(0, 2, 3, 1).squeeze(3).numpy()):
        row, column = divmod(index, columns)
        sheet.paste(PIL.Image.fromarray(image), (border + column * x_step, border + row * y_step))
    with atomic_file(png_path) as file:
        sheet.save(file, "PNG")
    page = PIL.Image.alpha_composite(PIL.Image.new("RGBA", size, "white"), sheet.convert("RGBA"))
    with atomic_file(Path(png_path).with_suffix(".pdf")) as file:
        page.convert("RGB").save(file, "PDF", resolution=dpi, quality=95, subsampling=0)
