"""The splitter's public class, which runs the four steps, and the loading of its shipped weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from threadpoolctl import threadpool_limits

from layered_flux.designs.boxes import Box, checked_box, snap
from layered_flux.designs.design import KINDS, MAX_LAYERS, Design, Layer
from layered_flux.designs.pictures import Picture, on_grey, opaque, read_rgba, size_of
from layered_flux.formats.digests import digest_of
from layered_flux.posters.detection import choose_boxes
from layered_flux.posters.doubts import with_doubts
from layered_flux.posters.filling.complete import Inpainter, complete
from layered_flux.posters.masks import dilate
from layered_flux.posters.networks import PosterNetworks
from layered_flux.posters.peeling import Peeler
from layered_flux.posters.rebuilding import Rebuilder
from trainkeel.errors import UserError
from trainkeel.torch import fingerprint

WEIGHTS = Path(__file__).with_name("weights.safetensors")
MIN_SIDE = 8  # The shortest side, in pixels, of a picture that may have layers.
METHOD = 1  # Raise this version when the same weights give other layers, so that stored results are computed again.


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """Keep NumPy and SciPy on one thread. Our fits are small, so more threads only spin on the networks' cores."""
    with threadpool_limits(1, "blas"):
        yield


class PosterSplitter:
    """Splits a poster into a background and layers, at the picture's own resolution.

    `load_splitter` returns the one that ships with the package, and `load_model` one that was fine-tuned.

    Attributes:
        networks: The box finder and the matting network.
        inpainter: None, or a function that fills the holes of photographs. It takes uint8 pixels [H, W, 3] and the
            bool mask [H, W] of the holes, and returns uint8 pixels [H, W, 3].
    """

    def __init__(self, networks: PosterNetworks, inpainter: Inpainter | None = None) -> None:
        self.networks = networks
        self.inpainter = inpainter

    @property
    def fingerprint(self) -> str:
        """A hash of the weights and of the method's version. Equal fingerprints give equal layers."""
        return digest_of(METHOD, fingerprint(self.networks))

    @_one_blas_thread()
    def find_boxes(self, image: Picture) -> list[tuple[Box, str]]:
        """Find the layers that a picture seems to have.

        Args:
            image: A file, a Pillow image or uint8 pixels, of any size and colour mode.

        Returns:
            Each layer's box (x0, y0, x1, y1) and its kind (text, shape, art or photo), from the bottom up.

        Raises:
            UserError: If the picture cannot be read.
        """
        return choose_boxes(self.networks, np.ascontiguousarray(on_grey(read_rgba(image))))

    @_one_blas_thread()
    def decompose(
        self,
        image: Picture,
        boxes: Sequence[Sequence[float]] | None = None,
        prompt: str = "",
        *,
        names: Sequence[str] | None = None,
        kinds: Sequence[str] | None = None,
        seed: int = 0,
    ) -> Design:
        """Split a picture into a background and one layer for each box.

        The picture is converted to sRGB and flattened on grey, and layers have only the names given. The function
        `layered_flux.decompose` also keeps a file's profile and transparency, and names layers by their kind.

        Args:
            image: A file, a Pillow image or uint8 pixels, of any size and colour mode.
            boxes: The layers' boxes (x0, y0, x1, y1) in pixels, from the bottom up. By default they are found.
            prompt: Kept as the design's caption.
            names: A name for each box.
            kinds: A kind for each box: text, shape, art or photo, or an empty string to let the splitter tell.
            seed: Has no effect, since nothing here is random. The other models take one.

        Returns:
            The design. Each layer is trimmed to its pixels, and has its hidden parts filled in.

        Raises:
            UserError: If the picture cannot be read, or a box is empty or outside it.
        """
        flat = np.ascontiguousarray(on_grey(read_rgba(image)))
        if boxes is None:
            if names is not None or kinds is not None:
                raise UserError("names and kinds need boxes to belong to; get some from find_boxes")
            found = choose_boxes(self.networks, flat)
            boxes, kinds = [box for box, _ in found], [kind for _, kind in found]
        size = size_of(flat)
        places = [snap(checked_box(box, size, f"box {number}"), size, 1) for number, box in enumerate(boxes, 1)]
        names, kinds = _one_each(names, "names", len(places)), _one_each(kinds, "kinds", len(places))
        unknown = [kind for kind in kinds if kind and kind not in KINDS]
        if unknown:
            raise UserError(f"a layer's kind is one of {', '.join(KINDS)}, not {unknown[0]!r:.40}")
        if len(places) > MAX_LAYERS:
            raise UserError(f"there are {len(places):,} boxes; the limit is {MAX_LAYERS:,}")
        if not places:
            return Design(opaque(flat), (), prompt, flat=flat)
        if min(size) < MIN_SIDE:
            raise UserError(
                f"the picture is {size[0]}×{size[1]}; one with layers needs at least {MIN_SIDE} pixels a side"
            )

        peeler = Peeler(self.networks.matting, flat)
        peeled = [peeler.peel(places[i], kinds[i], below=places[:i]) for i in reversed(range(len(places)))]

        hidden = dilate(peeler.hidden, 1)
        background = complete(
            peeler.picture, ~hidden, hidden, peeler.suspect, peeler.compressed, inpainter=self.inpainter
        )
        del peeler  # Its arrays are as large as the page. For the same reason, each peeled layer is popped below.

        rebuilder = Rebuilder(background, self.inpainter)
        layers = []
        for box, name in zip(places, names, strict=True):
            layer: Layer = replace(rebuilder.add(peeled.pop()), name=name)
            layer = layer.tightened() or layer.within(box)
            layers.append(replace(layer, pixels=np.ascontiguousarray(layer.pixels)))
        return with_doubts(Design(opaque(background.colours), tuple(layers), prompt, flat=flat))


def _one_each(values: Sequence[str] | None, what: str, count: int) -> Sequence[str]:
    """Return one value for each of `count` boxes: the given ones, or empty strings."""
    if values is not None and len(values) != count:
        raise UserError(f"there are {len(values)} {what} for {count} boxes")
    return [""] * count if values is None else values


def networks_with(weights: dict[str, torch.Tensor]) -> PosterNetworks:
    """Return the networks with these weights, in float32 and frozen."""
    with torch.random.fork_rng(devices=[]):  # Initialisation must not advance the caller's random generator.
        networks = PosterNetworks()
    networks.load_state_dict(weights)
    return networks.requires_grad_(False).eval()


def shipped_weights() -> dict[str, torch.Tensor]:
    """Return the weights that come with the package."""
    return load_file(WEIGHTS)


def load_splitter(inpainter: Inpainter | None = None, device: str | torch.device = "cpu") -> PosterSplitter:
    """Load the built-in splitter. Its weights come with the package, so nothing is downloaded.

    Args:
        inpainter: A function that fills the holes of photographs, as `PosterSplitter` describes it.
        device: The device on which the networks run.

    Returns:
        The splitter, ready to use.

    Example:
        >>> picture = np.full((120, 160, 3), 240, np.uint8)
        >>> picture[30:90, 40:120] = (200, 40, 40)
        >>> design = load_splitter().decompose(picture, boxes=[(35, 25, 125, 95)])
        >>> design.boxes
        [(40, 30, 120, 90)]
        >>> design.background[60, 80].tolist()
        [240, 240, 240, 255]
    """
    return PosterSplitter(networks_with(shipped_weights()).to(device), inpainter)
