"""Typesetting blocks of made-up words, as a coverage uint8 [H, W]."""

from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from layered_flux.designs.boxes import Size
from trainkeel.io import reading

# A syllable is an onset, a vowel and a coda. The choices are separated by commas, and some are empty.
ONSETS = ",,b,c,d,f,g,h,j,k,l,m,n,p,r,s,t,v,w,y,z,br,ch,cl,fl,gr,pl,qu,sh,st,th,tr"
VOWELS = "a,a,e,e,e,i,i,o,o,u,y,ai,ea,ee,oo,ou"
CODAS = ",,,,n,r,s,t,l,d,m,x,ng,st,ck"
SIGNS = ("{}%", "${}", "{}", "{}:30", "#{}", "20{}", "{}.99", "({})", "{}!", "&", "-")


def _word(rng: Generator) -> str:
    """Return a word of one or two syllables or, one time in ten, a number or a sign."""
    if rng.random() < 0.1:
        return SIGNS[rng.integers(len(SIGNS))].format(rng.integers(1, 100))
    parts = [part.split(",") for part in (ONSETS, VOWELS, CODAS)] * (1 if rng.random() < 0.6 else 2)
    return "".join(part[rng.integers(len(part))] for part in parts)


def _lines(rng: Generator, count: int, letters: float) -> list[str]:
    """Return `count` lines of up to about `letters` characters, all capitalised in one way."""
    lines = []
    for _ in range(count):
        line, length = _word(rng), letters * rng.uniform(0.55, 1)
        while len(line) < length - 2:
            punctuation = "" if rng.random() < 0.92 else ",.?!"[rng.integers(4)]
            line += f"{punctuation} {_word(rng)}"
        lines.append(line)
    case = (str.upper, str.title, str.capitalize, str.capitalize)[rng.integers(3 if letters < 16 else 4)]
    return [case(line) for line in lines]


def _font(path: Path | None, size: float) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    if path is None:
        return ImageFont.load_default(size)
    with reading(path, "a font"):
        return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


def lettering(rng: Generator, room: Size, lines: int, font: Path | None, align: float) -> tuple[np.ndarray, str]:
    """Typeset some lines of text that fit `room`, and return their coverage and their words.

    `align` places a short line, from 0 for the left to 1 for the right. Without a `font`, Pillow's own is used.
    """
    leading = rng.uniform(0.95, 1.5)
    size = max(9.0, room[1] / lines / leading)
    texts = _lines(rng, lines, min(55.0, room[0] / (0.52 * size)))  # A letter is about 0.52 of the font's size wide.
    face = _font(font, size)
    widest = max(map(face.getlength, texts))
    if widest > room[0]:
        size = max(8.0, size * room[0] / widest)
        face = _font(font, size)
    widths = [face.getlength(text) for text in texts]
    canvas = Image.new("L", (int(max(widths) + size), int(size * (lines * leading + 1.2))))
    draw = ImageDraw.Draw(canvas)
    for row, (text, width) in enumerate(zip(texts, widths, strict=True)):
        draw.text((size / 2 + align * (max(widths) - width), size * (0.2 + row * leading)), text, 255, face)
    mask = np.asarray(canvas.crop(canvas.getbbox()))
    if lines == 1 and rng.random() < 0.07:
        mask = _arched(rng, mask)
    return mask, " ".join(texts)


def _arched(rng: Generator, mask: np.ndarray) -> np.ndarray:
    """Return a line of text bent upwards or downwards along a parabola."""
    height, width = mask.shape
    rise = width * rng.uniform(0.08, 0.3)
    x, y = np.meshgrid(np.arange(width, dtype=np.float32), np.arange(int(height + rise) + 1, dtype=np.float32))
    sag = np.float32(rise) * (2 * x / width - 1) ** 2
    return cv2.remap(mask, x, y - (sag if rng.random() < 0.5 else np.float32(rise) - sag), cv2.INTER_LINEAR)
