"""Drawing the elements of a poster. Each fits a room of a given size, and is uint8 RGBA [H, W, 4]."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from layered_flux.designs.boxes import Size
from layered_flux.designs.pictures import on_grey, read_rgba, size_of
from layered_flux.synthesis.assets import Assets
from layered_flux.synthesis.poster import effects, outlines, paint
from layered_flux.synthesis.poster.lettering import lettering

MAX_PHOTO_SIDE = 1400


@lru_cache(maxsize=64)
def _photograph(path: Path, changed: int) -> np.ndarray:
    """Return a file's picture, scaled down. The modification time `changed` is there only as a key of the cache."""
    picture = Image.fromarray(on_grey(read_rgba(path)))
    picture.thumbnail((MAX_PHOTO_SIDE, MAX_PHOTO_SIDE))
    return np.asarray(picture)


class Elements:
    """Draws the elements of one poster, with one palette and three fonts.

    Some methods take the mean colour `behind` their room, and choose colours that stand out from it.
    """

    def __init__(self, rng: Generator, assets: Mapping[str, Assets]) -> None:
        self.rng, self.assets = rng, assets
        self.palette = paint.Palette(rng)
        self.fonts = [assets["fonts"].pick(rng) if "fonts" in assets else None for _ in range(3)]

    def chance(self, probability: float) -> bool:
        """Return True with this probability."""
        return bool(self.rng.random() < probability)

    def background(self, size: Size) -> np.ndarray:
        """Return a flat colour, a gradient, a pattern or a tinted photograph, [H, W, 3]."""
        colour = self.palette.pick() if self.chance(0.85) else np.full(3, 255.0)
        match self.rng.choice(["flat", "gradient", "pattern", "photo"], p=[0.25, 0.2, 0.25, 0.3]):
            case "flat":
                return paint.flat(colour, size)
            case "gradient":
                return paint.gradient(self.rng, colour, size)
            case "pattern":
                return paint.pattern(self.rng, colour, size)
        picture = self.photograph(size, "backgrounds" if "backgrounds" in self.assets else "photos")
        tint = self.rng.uniform(0.1, 0.75) * self.chance(0.55)
        return cv2.addWeighted(picture, 1 - tint, paint.flat(colour, size), tint, 0)

    def photograph(self, size: Size, key: str = "photos") -> np.ndarray:
        """Return a random part of a photograph [H, W, 3], in other colours and sometimes with an object in it."""
        rng = self.rng
        if key not in self.assets or self.chance(0.06):
            return paint.clouds(rng, size)
        path = self.assets[key].pick(rng)
        whole = _photograph(path, path.stat().st_mtime_ns)
        scale = min(np.divide(size_of(whole), size)) * rng.uniform(0.45, 1)
        width, height = (max(1, int(length * scale)) for length in size)
        x, y = rng.integers(whole.shape[1] - width + 1), rng.integers(whole.shape[0] - height + 1)
        picture = cv2.flip(cv2.resize(whole[y : y + height, x : x + width], size), int(rng.integers(-1, 2)))
        for _ in range(rng.integers(4)):  # Parts of other photographs add the hard edges that landscapes lack.
            picture = self._with_patch(picture, self.assets[key].pick(rng))
        mixing = np.eye(3)[rng.permutation(3)] * rng.uniform(0.8, 1.4) + rng.normal(0, 0.12, (3, 3))
        return cv2.transform(picture, np.column_stack([mixing, rng.normal(0, 15, 3)]))

    def _with_patch(self, picture: np.ndarray, path: Path) -> np.ndarray:
        """Blend an irregular part of another photograph into the picture, in place, and return the picture."""
        rng, whole = self.rng, _photograph(path, path.stat().st_mtime_ns)
        width, height = (max(1, int(length * rng.uniform(0.15, 0.7))) for length in size_of(picture))
        x, y = rng.integers(picture.shape[1] - width + 1), rng.integers(picture.shape[0] - height + 1)
        patch = cv2.resize(whole, (width, height))
        # The brighter half of the patch has a natural outline, unlike any shape that a designer would draw.
        ramp = np.outer(np.hanning(height + 2)[1:-1], np.hanning(width + 2)[1:-1]).astype(np.float32) ** 0.3
        weight = cv2.blur(patch[..., 1], (5, 5)) * ramp
        mask = ((weight - np.quantile(weight[::4, ::4], 0.55)) / 4).clip(0, 1).astype(np.float32)
        place = picture[y : y + height, x : x + width]
        place[:] = cv2.blendLinear(patch, place, mask, 1 - mask)
        return picture

    def text(self, room: Size, lines: int, align: float, behind: np.ndarray) -> tuple[np.ndarray, str]:
        """Return a block of text, and its words."""
        rng = self.rng
        is_large = room[1] / lines > 36  # Only large letters get outlines and gradients.
        mask, words = lettering(rng, room, lines, self.fonts[rng.integers(3)], align)
        colour = self.palette.against(behind, 85 if self.chance(0.9) else 35)
        if is_large and self.chance(0.22):
            fill = behind if self.chance(0.4) else self.palette.pick()
            width = max(1, round(room[1] / lines * rng.uniform(0.02, 0.09)))
            pixels = effects.stroked(effects.painted(fill, mask), self.palette.against(fill, 70), width)
        elif is_large and self.chance(0.14):
            pixels = effects.painted(paint.gradient(rng, colour, size_of(mask)), mask)
        else:
            pixels = effects.painted(colour, mask)
        if self.chance(0.16 if is_large else 0.03):
            return effects.shadowed(rng, pixels), words
        if self.chance(0.03):
            return effects.faded(pixels, rng.uniform(0.4, 0.8)), words
        return pixels, words

    def shape(self, room: Size, names: tuple[str, ...], behind: np.ndarray, hollow: bool = False) -> np.ndarray:
        """Return a panel in one of the named outlines, or with `hollow` only its border."""
        rng = self.rng
        corners = outlines.outline(rng, names, room)
        mask = outlines.coverage(corners, room)
        colour = self.palette.against(behind, 45) if self.chance(0.85) else paint.shade_of(rng, behind)
        border = min(paint.log_uniform(rng, 1, 14), min(room) / 5)
        if hollow and self.chance(0.35):
            return effects.painted(colour, outlines.beads(rng, corners, room))
        if hollow:
            return effects.painted(colour, cv2.subtract(mask, outlines.coverage(corners, room, border)))
        if self.chance(0.17):
            return effects.faded(effects.painted(colour, mask), rng.uniform(0.25, 0.92))
        fill = paint.gradient(rng, colour, room) if self.chance(0.22) else colour
        pixels = effects.painted(paint.pattern(rng, colour, room) if self.chance(0.02) else fill, mask)
        if self.chance(0.13):
            inner = effects.painted(pixels[..., :3], outlines.coverage(corners, room, border))
            pixels = effects.over(inner, effects.painted(self.palette.against(colour, 50), mask))
        return effects.shadowed(rng, pixels) if self.chance(0.13) else pixels

    def photo(self, room: Size) -> np.ndarray:
        """Return a photograph in a frame."""
        rng = self.rng
        corners = outlines.outline(rng, outlines.FRAMES, room)
        border = min(room) * rng.uniform(0.01, 0.06) * self.chance(0.35)
        pixels = effects.painted(self.photograph(room), outlines.coverage(corners, room, border))
        if border:
            colour = np.full(3, 255.0) if self.chance(0.6) else self.palette.pick()
            pixels = effects.over(pixels, effects.painted(colour, outlines.coverage(corners, room)))
        pixels = effects.turned(pixels, rng.normal(0, 6)) if self.chance(0.28) else pixels
        return effects.shadowed(rng, pixels) if self.chance(0.45) else pixels

    def art(self, room: Size) -> np.ndarray:
        """Return a piece of clip art."""
        rng = self.rng
        for _ in range(3):  # Small files are enlarged only if no larger one turns up, since that blurs their edges.
            pixels = self.assets["art"].picture(rng, MAX_PHOTO_SIDE)[0] if "art" in self.assets else self._doodle()
            scale = min(np.divide(room, size_of(pixels)))
            if scale <= 1.3:
                break
        width, height = (max(1, round(length * min(scale, 1.8))) for length in size_of(pixels))
        pixels = np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
        pixels = effects.recoloured(rng, pixels) if self.chance(0.5) else pixels
        pixels = cv2.flip(pixels, 1) if self.chance(0.5) else pixels
        pixels = effects.turned(pixels, rng.normal(0, 20)) if self.chance(0.15) else pixels
        if self.chance(0.04):
            pixels = effects.stroked(pixels, np.full(3, 255.0), int(rng.integers(2, 8)))
        return effects.shadowed(rng, pixels) if self.chance(0.25) else pixels

    def _doodle(self) -> np.ndarray:
        """Return a heap of outlined shapes, which stands in for clip art where there is none."""
        rng, canvas = self.rng, Image.new("RGBA", (320, 320))
        for _ in range(rng.integers(3, 8)):
            size = int(rng.integers(30, 180)), int(rng.integers(30, 180))
            mask = outlines.coverage(outlines.outline(rng, outlines.BADGES, size), size)
            part = effects.painted(paint.gradient(rng, paint.random_colour(rng), size), mask)
            corner = 160 - int(size[0] * rng.uniform(0.2, 0.8)), 160 - int(size[1] * rng.uniform(0.2, 0.8))
            canvas.alpha_composite(Image.fromarray(effects.stroked(part, np.zeros(3), 2)), corner)
        return np.asarray(canvas.crop(canvas.getbbox()))
