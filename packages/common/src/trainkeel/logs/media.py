"""Images, videos and histograms, which can be logged beside numbers."""

import base64
import io
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray


def _array(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):  # A torch tensor, perhaps on a GPU or in bfloat16.
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    return np.asarray(value)


def _picture(pixels: NDArray[Any]) -> PIL.Image.Image:
    if pixels.ndim != 2 and (pixels.ndim != 3 or pixels.shape[-1] not in (1, 3, 4)):
        raise ValueError(f"expected pixels [H, W] or [H, W, 1|3|4], got the shape {list(pixels.shape)}")
    if pixels.dtype.kind in "fb":
        pixels = np.nan_to_num(pixels.astype(np.float32)) * 255 + 0.5
    pixels = pixels.clip(0, 255).astype(np.uint8)
    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


class Image:
    """A picture to log.

    Args:
        image: A matplotlib figure, or pixels [H, W] or [H, W, C] as uint8 or as floats in [0, 1].

    Attributes:
        data: The bytes of a PNG file.
    """

    suffix = ".png"

    def __init__(self, image: Any) -> None:
        file = io.BytesIO()
        if hasattr(image, "savefig"):
            image.savefig(file, format="png")
        else:
            _picture(_array(image)).save(file, format="png")
        self.data = file.getvalue()

    def _repr_png_(self) -> bytes:
        return self.data


class Video:
    """A video to log.

    Args:
        frames: Pixels [T, H, W, C], as uint8 or as floats in [0, 1].
        fps: Frames per second.

    Attributes:
        data: The bytes of a GIF file.
    """

    suffix = ".gif"

    def __init__(self, frames: Any, fps: float = 15) -> None:
        first, *rest = (_picture(frame) for frame in _array(frames))
        file = io.BytesIO()
        first.save(file, format="gif", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
        self.data = file.getvalue()

    def _repr_html_(self) -> str:
        return f'<img alt="video" src="data:image/gif;base64,{base64.b64encode(self.data).decode()}">'


class Histogram:
    """A histogram to log. Only TensorBoard shows it.

    Args:
        values: An array or a tensor of any shape. Values that are not finite are left out.
        bins: The number of bins.
    """

    def __init__(self, values: Any, bins: int = 64) -> None:
        values = _array(values).astype(np.float64).ravel()
        self.values = values[np.isfinite(values)]
        edges = _edges(self.values, bins) if isinstance(bins, int) else bins
        self.counts, self.edges = np.histogram(self.values, edges)


def _edges(values: NDArray[np.float64], bins: int) -> NDArray[np.float64]:
    """Return even edges over the values. numpy's own refuse a range that is too narrow, or too wide, for float64."""
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
    if low == high:
        low, high = low - 0.5, high + 0.5
    edges = 2 * np.linspace(low / 2, high / 2, bins + 1)
    edges[0], edges[-1] = low, high
    return np.sort(edges)  # In a narrow range some are equal, and their bins stay empty.
