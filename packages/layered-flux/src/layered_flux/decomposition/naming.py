"""Names for the layers that the user did not name."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from layered_flux.designs.design import Design, Layer
from trainkeel.errors import import_extra

MAX_NAME = 60
READ_SIDE = 640  # A longer text layer is scaled down towards this side before it is read.
MIN_READ_HEIGHT = 96  # A long line is never scaled below this height.


def with_layer_names(design: Design, read_words: Callable[[Layer], str] | None = None) -> Design:
    """Name every unnamed layer by its kind and a number, or a text layer by its words if `read_words` is given."""
    taken = {layer.name for layer in design.layers}
    counts, layers = Counter[str](), []
    for layer in design.layers:
        name = layer.name or (read_words(layer) if read_words and layer.kind == "text" else "")
        while not name:
            counts[layer.kind] += 1
            numbered = f"{layer.kind.capitalize() or 'Layer'} {counts[layer.kind]}"
            name = "" if numbered in taken else numbered
        layers.append(replace(layer, name=name))
    return replace(design, layers=tuple(layers))


class WordReader:
    """Reads the words of a text layer with RapidOCR, whose package holds its models."""

    def __init__(self) -> None:
        import_extra("onnxruntime", "layered-flux", "ocr")
        library: Any = import_extra("rapidocr", "layered-flux", "ocr")
        # RapidOCR's defaults suit whole pages. They would enlarge a short line and take many times longer.
        self._engine = library.RapidOCR(
            params={"Global.log_level": "error", "Global.use_cls": False, "Det.limit_side_len": 64}
        )

    def __call__(self, layer: Layer) -> str:
        """Return the layer's words on one line, or an empty string if none can be read."""
        if not layer.pixels[..., 3].any():
            return ""
        words = " ".join(" ".join(self._engine(_on_paper(layer.pixels)).txts or ()).split())
        return words if len(words) <= MAX_NAME else words[: MAX_NAME - 1].rstrip() + "…"


def _on_paper(pixels: np.ndarray) -> np.ndarray:
    """Return the layer in BGR with a margin, on black or on white, whichever gives more contrast."""
    alpha = pixels[..., 3:] / np.float32(pixels[..., 3].max())
    paper = 0 if (pixels[..., :3] * alpha).mean() > 128 * alpha.mean() else 255
    flat = (pixels[..., 2::-1] * alpha + paper * (1 - alpha)).astype(np.uint8)
    scale = min(1, max(READ_SIDE / max(flat.shape), MIN_READ_HEIGHT / min(flat.shape[:2])))
    small = cv2.resize(flat, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return np.pad(small, ((32, 32), (32, 32), (0, 0)), constant_values=paper)
