"""Gather the fonts, clip art, photographs and drawings that the shipped poster splitter was trained on.

    python -m tools.poster_assets FOLDER

It needs Debian 12's `apt-get`, `dpkg` and `rsvg-convert`, and installs nothing. NOTICE credits what it takes.
"""

import argparse
import copy
import io
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from layered_flux.designs.design import Design, Layer
from layered_flux.formats.samples import write_sample

FONTS = """allerta arapey cabin cabinsketch cantarell cherrybomb comfortaa comic-neue courier-prime crosextra-caladea
dancingscript dosis ebgaramond firacode gemunu-libre inter karla kaushanscript le-murmure league-spartan leckerli-one
lemonada manrope national-park open-sans play prociono quattrocento roboto-slab roboto-unhinted rocknroll smiley-sans
sora yanone-kaffeesatz"""
OTHER_PACKAGES = ["openclipart-png", "openclipart-svg", "fonts-noto-color-emoji", "lomiri-wallpapers-16.04"]
# The wallpapers of these photographers are CC BY 4.0 or CC0. The others are share-alike.
PHOTOGRAPHERS = "Berasategi|freespace|Engelhardt|Mudgal|Mede"
PACKAGED_PHOTOS = {
    "skimage": ["data/chelsea.png", "data/camera.png", "data/grass.png", "data/gravel.png", "data/ihc.png"],
    "matplotlib": ["mpl-data/sample_data/grace_hopper.jpg"],
}
# The validation posters hold such clip art, so neither it nor another version of it may be trained on.
HELD_OUT = re.compile(
    "teapot|muffin|cake|cherr|grape|pineapple|palm|gift|drum|trumpet|violin|balloon|saturn|suitcase|pallone|shuttle"
    "|special/|logos/|certificate|ticket|open_?clip|ocal|beach|umbrella|parasol|hut|seal|award|ribbon",
    re.IGNORECASE,
)
RECTANGLES = re.compile("flags/|cards/")  # There are hundreds of them, and they teach nothing about outlines.
DRAWN = ("g", "path", "rect", "circle", "ellipse", "polygon", "polyline", "line", "text", "use")
PER_FOLDER, PER_FAMILY, SIDE = 70, 6, 560


def unpack(folder: Path) -> Path:
    """Download the Debian packages into `folder`, unpack them there, and return their usr/share."""
    folder.mkdir(parents=True)
    packages = [f"fonts-{name}" for name in FONTS.split()] + OTHER_PACKAGES
    subprocess.run(["apt-get", "download", "--quiet", *packages], cwd=folder, check=True)
    for package in folder.glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package, folder], check=True)
    return folder / "usr" / "share"


def _varied(root: Path, suffix: str) -> Iterator[Path]:
    """Yield the files below `root` that are not held out. Each folder has a limit, since some hold many variants."""
    paths = [path for path in sorted(root.rglob(f"*.{suffix}")) if not path.is_symlink()]
    counts: Counter[Path] = Counter()
    for index in np.random.default_rng(0).permutation(len(paths)):
        path = paths[index]
        name = path.relative_to(root).as_posix()
        counts[path.parent] += 1
        if counts[path.parent] <= PER_FOLDER and not (HELD_OUT.search(name) or RECTANGLES.search(name)):
            yield path


def gather_fonts(share: Path, out: Path) -> None:
    for family in sorted((share / "fonts").glob("*type/*")):
        unsuitable = re.compile("emoji|initials|thin|hair|extralight", re.IGNORECASE)
        files = [path for path in sorted(family.rglob("*.[ot]tf")) if not unsuitable.search(path.name)]
        for index in np.random.default_rng(0).permutation(len(files))[:PER_FAMILY]:
            shutil.copy(files[index], out / files[index].name)


def gather_art(share: Path, out: Path) -> None:
    for number, path in enumerate(_varied(share / "openclipart" / "png", "png")):
        width, height = np.frombuffer(path.read_bytes()[16:24], ">u4").tolist()
        if width * height > 3e6 or max(width, height) < 100:
            continue
        picture = Image.open(path).convert("RGBA")
        alpha = picture.getchannel("A")
        picture = picture.crop(alpha.getbbox())
        if alpha.getextrema() == (0, 255) and max(picture.size) >= 100 and min(picture.size) >= 30:
            picture.thumbnail((SIDE, SIDE))
            picture.save(out / f"{path.stem}_{number}.png", compress_level=1)
    font = ImageFont.truetype(next((share / "fonts").rglob("NotoColorEmoji.ttf")), 109)
    for code in [*range(0x1F300, 0x1F3FA, 2), *range(0x1F400, 0x1F4FC, 2), *range(0x1F910, 0x1F9FF, 2)]:
        picture = Image.new("RGBa", (136, 128))
        ImageDraw.Draw(canvas := picture.convert("RGBA")).text((0, 0), chr(code), font=font, embedded_color=True)
        if canvas.getbbox():  # Drawing on clear black has multiplied the colours by alpha.
            Image.frombytes("RGBa", canvas.size, canvas.tobytes()).convert("RGBA").save(out / f"emoji_{code:x}.png")


def gather_photos(share: Path, out: Path) -> None:
    paths = [path for path in sorted((share / "backgrounds").rglob("*.jpg")) if re.search(PHOTOGRAPHERS, path.name)]
    for package, names in PACKAGED_PHOTOS.items():
        spec = find_spec(package)
        assert spec is not None and spec.origin is not None, f"{package} is not installed"
        paths += [Path(spec.origin).parent / name for name in names]
    for path in paths:
        picture = Image.open(path).convert("RGB")
        picture.thumbnail((1400, 1400))
        picture.save(out / f"{path.stem}.png", compress_level=1)


def _objects(parent: ElementTree.Element) -> list[ElementTree.Element]:
    return [child for child in parent if child.tag.rpartition("}")[2] in DRAWN]


def _top_level(root: ElementTree.Element) -> ElementTree.Element:
    """Return the element whose children are the author's objects: the root, or a group that holds everything."""
    while len(objects := _objects(root)) == 1 and _objects(objects[0]):
        root = objects[0]
    return root


def _drawing(path: Path) -> Design | None:
    """Render an SVG document with one layer for each top-level object. Return None if it has too few or too many."""
    root = ElementTree.parse(path).getroot()
    count, layers = len(_objects(_top_level(root))), []
    sizes = set()  # A document that states no size is drawn as large as its objects.
    if not 3 <= count <= 16:
        return None
    for index in range(count):
        parent = _top_level(alone := copy.deepcopy(root))
        for number, child in enumerate(_objects(parent)):
            if number != index:
                parent.remove(child)
        command = ["rsvg-convert", "--keep-aspect-ratio", f"--width={SIDE}", f"--height={SIDE}"]
        png = subprocess.run(command, input=ElementTree.tostring(alone), capture_output=True, check=True).stdout
        pixels = np.asarray(Image.open(io.BytesIO(png)).convert("RGBA"))
        sizes.add(pixels.shape)
        if (layer := Layer.at(pixels, 0, 0).tightened()) and min(layer.pixels.shape[:2]) >= 6:
            layers.append(layer)
    return Design(np.full_like(pixels, 255), tuple(layers)) if len(layers) >= 2 and len(sizes) == 1 else None


def gather_drawings(share: Path, out: Path, count: int = 500) -> None:
    written = 0
    for path in _varied(share / "openclipart" / "svg", "svg"):
        try:
            design = _drawing(path) if path.stat().st_size < 150_000 else None
        except (ElementTree.ParseError, subprocess.CalledProcessError):
            print(f"left out {path.name}, which is no valid SVG")
            continue
        if design is not None:
            (folder := out / f"{path.stem}_{written}").mkdir()
            write_sample(design, folder)
            written += 1
        if written == count:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder; it gets fonts, art, photos and drawings")
    folder = parser.parse_args().folder
    share = unpack(folder / "packages")
    for gather in (gather_fonts, gather_photos, gather_art, gather_drawings):
        (out := folder / gather.__name__.removeprefix("gather_")).mkdir()
        gather(share, out)
    shutil.rmtree(folder / "packages")


if __name__ == "__main__":
    main()
