"""Laying out a poster: the page is cut into random cells, each gets a group of elements, and a few more overlap."""

import io
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image

from layered_flux.designs.boxes import Size
from layered_flux.designs.design import Design, Layer
from layered_flux.designs.pictures import opaque, size_of
from layered_flux.synthesis.assets import Assets
from layered_flux.synthesis.poster import effects, outlines
from layered_flux.synthesis.poster.elements import Elements
from layered_flux.synthesis.poster.paint import log_uniform

ASPECTS = (1, 1, 1, 0.8, 0.71, 0.71, 0.56, 0.45, 1.33, 1.5, 1.78, 2, 2.6, 3.4)  # Width over height.


class Room(NamedTuple):
    """A rectangle on the page that an element may fill, given by its centre and its size."""

    x: float
    y: float
    width: float
    height: float

    @property
    def size(self) -> Size:
        return max(4, round(self.width)), max(4, round(self.height))

    def scaled(self, across: float, down: float | None = None) -> "Room":
        """Return the room scaled about its centre. One factor applies to both sides."""
        return Room(self.x, self.y, self.width * across, self.height * (across if down is None else down))

    def square(self) -> "Room":
        """Return the largest square at the room's centre."""
        return Room(self.x, self.y, min(self.width, self.height), min(self.width, self.height))

    def rows(self, shares: np.ndarray) -> list["Room"]:
        """Return the room cut into rows whose heights are proportional to `shares`."""
        heights = self.height * shares / shares.sum()
        centres = self.y - self.height / 2 + heights.cumsum() - heights / 2
        return [Room(self.x, y, self.width, height) for y, height in zip(centres, heights, strict=True)]

    def columns(self, shares: np.ndarray) -> list["Room"]:
        """Return the room cut into columns, as the transposed rows of the transposed room."""
        return [Room(y, x, h, w) for x, y, w, h in Room(self.y, self.x, self.height, self.width).rows(shares)]


def draw_poster(rng: Generator, assets: Mapping[str, Assets], side: int) -> Design:
    """Return a random poster whose longer side is between 40% of `side` and all of it."""
    aspect = rng.choice(ASPECTS) * rng.uniform(0.92, 1.08)
    longer = side * log_uniform(rng, 0.4, 1)
    longer = min(side, longer * max(aspect, 1 / aspect) ** 0.3)  # A narrow page is made longer, to keep some area.
    size = max(8, round(longer * min(aspect, 1))), max(8, round(longer / max(aspect, 1)))
    page = _Page(rng, assets, size)
    page.fill()
    return Design(page.background, tuple(page.layers), flat=as_saved(rng, np.asarray(page.canvas.convert("RGB"))))


def restage(rng: Generator, assets: Mapping[str, Assets], design: Design) -> Design:
    """Return an existing design with its colour channels shuffled and, half of the time, on a new background."""
    draw, background = Elements(rng, assets), design.background
    if draw.chance(0.5):
        background = opaque(draw.background(design.size))
    order = [*rng.permutation(3), 3]
    layers = tuple(replace(layer, pixels=layer.pixels.take(order, -1)) for layer in design.layers)
    design = Design(background.take(order, -1), layers)
    return replace(design, flat=as_saved(rng, design.image))


def as_saved(rng: Generator, picture: np.ndarray) -> np.ndarray:
    """Return the picture as it reaches a user: three times in ten it has been through JPEG."""
    if rng.random() >= 0.3:
        return picture
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "JPEG", quality=int(rng.integers(60, 96)), subsampling=2 * (rng.random() < 0.8))
    return np.asarray(Image.open(file))


class _Page:
    """A poster that is being laid out. Each method that takes a room adds its layers on top of the earlier ones."""

    def __init__(self, rng: Generator, assets: Mapping[str, Assets], size: Size) -> None:
        self.rng, self.size, self.draw = rng, size, Elements(rng, assets)
        self.chance = self.draw.chance
        self.background = opaque(self.draw.background(size))
        self.canvas = Image.fromarray(self.background).copy()
        self.layers: list[Layer] = []
        self.is_wordless = self.chance(0.1)  # Otherwise the finder would recognise a panel only by the text on it.

    def fill(self) -> None:
        """Add the backdrops, then a group of elements in each cell, then a few extras across the cells' edges."""
        rng = self.rng
        width, height = self.size
        page = Room(width / 2, height / 2, width, height)
        for _ in range(rng.choice(3, p=[0.55, 0.35, 0.1])):
            self._backdrop(page)
        if self.chance(0.14):
            page = self._nest(page.scaled(rng.uniform(0.85, 0.98)))
        cells = self._cells(page.scaled(rng.uniform(0.86, 0.98)), int(rng.choice([1, 2, 2, 3, 3, 3, 4, 4, 5, 7])))
        groups = [self._words, self._card, self._art, self._photo, self._label]
        chosen = rng.choice(len(groups), len(cells), p=[0.3, 0.19, 0.27, 0.13, 0.11])
        # Pictures mostly go first, so that where cells overlap the words lie on top.
        for index in np.argsort(-chosen if self.chance(0.7) else rng.random(len(cells)), kind="stable"):
            may_overlap = self.chance(0.35)
            room = cells[index].scaled(rng.uniform(0.8, 1.2 if may_overlap else 0.97))
            if not self._hides_text(room):
                groups[chosen[index]](room)
        for _ in range(rng.choice(4, p=[0.2, 0.35, 0.3, 0.15])):
            self._extra(cells[rng.integers(len(cells))])

    def _cells(self, room: Room, count: int) -> list[Room]:
        """Return the room cut into `count` cells, by splitting one of the largest again and again."""
        cells = [room]
        while len(cells) < count:
            cell = cells.pop(int(np.argmax([c.width * c.height * self.rng.uniform(0.5, 1) for c in cells])))
            is_wide = cell.width > cell.height * log_uniform(self.rng, 0.9, 3)
            cells += (cell.columns if is_wide else cell.rows)(self.rng.uniform(1, 2.5, 2))
        return cells

    def _behind(self, room: Room) -> np.ndarray:
        """Return the mean colour [3] of the page so far, at nine points of a room."""
        x = np.linspace(room.x - room.width / 3, room.x + room.width / 3, 3).clip(0, self.size[0] - 1)
        y = np.linspace(room.y - room.height / 3, room.y + room.height / 3, 3).clip(0, self.size[1] - 1)
        return np.asarray(np.array([self.canvas.getpixel((int(i), int(j))) for i in x for j in y]).mean(0)[:3])

    def _hides_text(self, room: Room) -> bool:
        """Return whether a room lies on more than a corner of some text, which a designer would avoid."""
        boxes = np.array([layer.box for layer in self.layers if layer.kind == "text"]).reshape(-1, 4)
        centre, half = np.array(room[:2]), np.array(room[2:]) / 2
        shared = (np.minimum(centre + half, boxes[:, 2:]) - np.maximum(centre - half, boxes[:, :2])).clip(0)
        return bool((shared.prod(1) > 0.12 * (boxes[:, 2:] - boxes[:, :2]).prod(1)).any())

    def _place(self, pixels: np.ndarray, room: Room, kind: str, name: str = "", align: float = 0.5) -> None:
        """Add pixels as a layer, clipped to the page. `align` runs from 0 for the room's left to 1 for its right."""
        width, height = size_of(pixels)
        x, y = round(room.x - room.width / 2 + align * (room.width - width)), round(room.y - height / 2)
        box = max(x, 0), max(y, 0), min(x + width, self.size[0]), min(y + height, self.size[1])
        if box[2] - box[0] < 2 or box[3] - box[1] < 2:
            return
        if layer := Layer.at(pixels, x, y, name or kind.capitalize(), kind).within(box).tightened():
            self.canvas.alpha_composite(Image.fromarray(layer.pixels), layer.box[:2])
            self.layers.append(layer)

    def _shape(self, room: Room, names: tuple[str, ...], degrees: float = 0, hollow: bool = False) -> None:
        """Add a panel with one of the named outlines."""
        pixels = self.draw.shape(room.size, names, self._behind(room), hollow)
        self._place(effects.turned(pixels, degrees) if degrees else pixels, room, "shape")

    def _text(self, room: Room, lines: int, align: float = 0.5, degrees: float = 0) -> None:
        if self.is_wordless:
            return
        pixels, words = self.draw.text(room.size, lines, align, self._behind(room))
        self._place(effects.turned(pixels, degrees) if degrees else pixels, room, "text", words, align)

    def _backdrop(self, page: Room) -> None:
        """Add a band along an edge of the page, or a large shape that may run off it."""
        rng = self.rng
        if self.chance(0.65):
            share, first = rng.uniform(0.1, 0.55), self.chance(0.4)
            shares = np.array([share, 1 - share] if first else [1 - share, share])
            is_column = self.chance(0.6 if page.width > 1.3 * page.height else 0.15)
            band = (page.columns if is_column else page.rows)(shares)[0 if first else 1]
            self._shape(band, ("rectangle",) if first or is_column else ("rectangle", "rectangle", "wave"))
        else:
            side = min(self.size) * rng.uniform(0.4, 1)
            room = Room(page.width * rng.random(), page.height * rng.random(), side, side)
            self._shape(room, outlines.BADGES)

    def _nest(self, room: Room) -> Room:
        """Add panels and borders inside each other, as on a certificate, and return the room that is left within."""
        for _ in range(self.rng.integers(1, 5)):
            self._shape(room, ("rectangle", "rounded"), hollow=self.chance(0.4))
            inset = min(room.size) * log_uniform(self.rng, 0.015, 0.15)
            room = Room(room.x, room.y, room.width - inset, room.height - inset)
        return room

    def _words(self, room: Room) -> None:
        """Add a column of headings, paragraphs, rules and labels."""
        rng = self.rng
        count = int(np.clip(rng.integers(1, 5), 1, max(1, room.height // 45)))
        shares = rng.uniform(0.6, 1.4, count)
        shares[rng.integers(min(count, 2))] *= rng.uniform(1.2, 3)
        align = float(rng.choice([0, 0.5, 0.5, 1], p=[0.35, 0.3, 0.3, 0.05]))
        for row, share in zip(room.rows(shares), shares, strict=True):
            is_heading = share == shares.max() and self.chance(0.85)
            row = row.scaled(1, rng.uniform(0.65, 0.98))
            if not is_heading and self.chance(0.25):
                width = row.width * rng.uniform(0.4, 1)
                self._label(row._replace(x=row.x + (align - 0.5) * (row.width - width), width=width))
            elif not is_heading and self.chance(0.06):
                self._shape(row._replace(height=rng.uniform(2, 8)), ("rectangle", "pill"))
            else:
                tallest = row.width / 3 if is_heading else min(row.width / 10, rng.uniform(16, 48))
                lines = int(np.clip(rng.integers(1, 4 if is_heading else 6), 1, max(1, row.height // 18)))
                degrees = rng.normal(0, 10) * self.chance(0.05)
                self._text(row._replace(height=min(row.height, lines * tallest)), lines, align, degrees)

    def _card(self, room: Room) -> None:
        """Add a panel with text on it, and sometimes with clip art or a photograph beside the text."""
        is_round = self.chance(0.45) and max(room.size) < 1.8 * min(room.size)
        room = room.square() if is_round else room
        self._shape(room, ("ellipse",) if is_round else outlines.PANELS, hollow=self.chance(0.08))
        inner = room.scaled(self.rng.uniform(0.6, 0.75) if is_round else self.rng.uniform(0.7, 0.9))
        if self.chance(0.25) and min(inner.size) > 120:
            first, inner = self._cells(inner, 2)
            add_picture = self._art if self.chance(0.6) else self._photo
            add_picture(first.scaled(0.9))
        self._words(inner)

    def _label(self, room: Room) -> None:
        """Add one line of text on a small shape, such as a button or a ribbon."""
        rng = self.rng
        room = room._replace(height=min(room.height, room.width / 2.5, max(self.size) * rng.uniform(0.05, 0.13)))
        degrees = rng.normal(0, 8) * self.chance(0.08)
        self._shape(room, outlines.LABELS, degrees, hollow=self.chance(0.08))
        self._text(room.scaled(rng.uniform(0.6, 0.85), rng.uniform(0.5, 0.85)), 1, degrees=degrees)

    def _art(self, room: Room) -> None:
        """Add clip art, sometimes on a badge."""
        if self.chance(0.3):
            self._shape(room.square(), outlines.BADGES)
            room = room.square().scaled(self.rng.uniform(0.65, 1.1))
        self._place(self.draw.art(room.size), room, "art")

    def _photo(self, room: Room) -> None:
        room = room.square() if self.chance(0.3) or max(room.size) > 3 * min(room.size) else room
        self._place(self.draw.photo(room.size), room, "photo")

    def _extra(self, cell: Room) -> None:
        """Add clip art, a badge or a plain shape across a corner or an edge of a cell, if a place hides no text."""
        rng = self.rng
        side = float(np.sqrt(np.prod(self.size))) * rng.uniform(0.12, 0.42)
        for _ in range(12):
            x, y = np.array(cell[:2]) + np.array(cell[2:]) * rng.choice([-1, 1], 2) * rng.uniform([0.1, 0.3], 0.55)
            x, y = np.clip([x, y], 0.4 * side, np.subtract(self.size, 0.4 * side))
            room = Room(x, y, side, side)
            if not self._hides_text(room) or self.chance(0.02):
                break
        else:
            return
        if self.chance(0.55):
            self._place(self.draw.art(room.size), room, "art")
        elif self.chance(0.7):
            room = room.scaled(0.75)
            self._shape(room, outlines.BADGES)
            degrees = rng.normal(0, 12) * self.chance(0.5)
            self._text(room.scaled(0.65, rng.uniform(0.3, 0.55)), int(rng.integers(1, 3)), degrees=degrees)
        else:
            room = room.scaled(rng.uniform(0.3, 1), rng.uniform(0.3, 1))
            self._shape(room, outlines.ALL, rng.uniform(0, 360) * self.chance(0.5), hollow=self.chance(0.2))
