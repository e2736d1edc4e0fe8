"""Bring result folders up to date, one picture after another."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from layered_flux.decomposition.engines import Engine, ModelError, code_name, is_default_finder
from layered_flux.decomposition.input_image import InputImage, read_input_image
from layered_flux.decomposition.naming import WordReader, with_layer_names
from layered_flux.decomposition.requests import NamedBox, Request, named_boxes, read_boxes
from layered_flux.decomposition.results import BOXES, check_replaceable, earlier_request, read_doubts, write_result
from layered_flux.designs.boxes import Size, checked_box
from layered_flux.designs.pictures import size_of
from layered_flux.formats.digests import digest_of
from layered_flux.posters.doubts import with_doubts
from trainkeel.errors import UserError
from trainkeel.io import check_output, reading, sha256
from trainkeel.logs import Progress

log = logging.getLogger(__name__)
Proposer = Callable[[Image.Image], Any]  # Maps an RGB picture to boxes, in either form of a boxes file.


class Outcome(NamedTuple):
    """What happened to one picture. It was skipped if it was not written and did not fail."""

    written: bool = False
    failure: str | None = None
    doubts: Sequence[str] = ()


@dataclass
class Job:
    """The model and the options that all pictures of one `decompose` command share."""

    engine: Engine
    out: Path
    formats: list[str]
    proposer: Proposer | None
    seed: int
    box_size: int | None
    read_words: WordReader | None

    def run(self, requests: Sequence[Request], single: bool) -> dict[str, Outcome]:
        """Return the outcome of each request by its name. A failure is raised only for a `single` picture."""
        outcomes: dict[str, Outcome] = {}
        show = self.engine.runtime.is_main and not single
        with Progress("decomposing", len(requests), unit="images", show=show) as progress:
            for request in requests:
                try:
                    written = self._decompose(request)
                    outcomes[request.name] = Outcome(written, doubts=read_doubts(self.out / request.name))
                except Exception as error:  # A user's proposer or a full GPU can raise anything.
                    if single or isinstance(error, ModelError):
                        raise
                    kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
                    outcomes[request.name] = Outcome(failure=kind + " ".join(str(error).split()))
                    log.error("%s failed: %s", request.name, outcomes[request.name].failure)
                progress.update(len(outcomes))
        return outcomes

    def _decompose(self, request: Request) -> bool:
        """Bring one result up to date, and return whether it had to be written."""
        folder = self.out / request.name
        picture = cache(partial(read_input_image, request.image))  # A skipped picture is never decoded.
        with reading(request.image, "an image"):
            image = sha256(request.image)
        earlier = earlier_request(folder)
        boxes, finder = self._boxes(request, picture, earlier if earlier.get("image") == image else {})
        digest = self._digest(image, boxes, request.prompt)
        if earlier.get("digest") == digest and earlier["complete"] and set(self.formats) <= set(earlier["formats"]):
            return False

        source, edited = str(request.image.resolve()), earlier.get("edited", False)
        if earlier.get("source", source) != source and earlier["image"] != image:
            raise UserError(f"{folder} is the result of another picture, {earlier['source']}; choose another --out")
        check_replaceable(folder, boxes, edited)
        if request.image.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{request.image} lies in its own result folder; choose another --out")
        check_output(folder, folder=True, inputs=self.engine.inputs)
        for number, entry in enumerate(boxes, 1):
            checked_box(entry.box, size_of(picture().pixels), f"box {number}")

        design = self.engine.split(picture(), boxes, request.prompt, self.seed)
        design = replace(design, flat=picture().flat, dpi=picture().dpi, profile=picture().profile)
        design = with_layer_names(with_doubts(design), self.read_words)
        formats = sorted({*self.formats, *earlier.get("formats", ())})  # Keep the formats that the result had.
        record = {"image": image, "proposer": finder, "formats": formats, "digest": digest}
        write_result(design, boxes, folder, formats, record | {"source": source, "edited": edited})
        if doubts := read_doubts(folder):
            log.warning("%s: check %s", request.name, "; ".join(doubts))
        return True

    def _boxes(
        self, request: Request, picture: Callable[[], InputImage], earlier: dict[str, Any]
    ) -> tuple[list[NamedBox], str | None]:
        """Return the boxes, and the name of the method that found them, which is None if they were given.

        `earlier` is the stored request of an earlier result of the same picture, or empty if there is none.
        """
        boxes: Sequence[NamedBox]
        stored = self.out / request.name / BOXES
        if request.boxes is not None:
            boxes, finder = request.boxes, None
            if self.box_size:
                boxes = _scaled(boxes, self.box_size, size_of(picture().pixels))
        elif earlier and stored.exists() and self._keeps_boxes(earlier):
            boxes, finder = read_boxes(stored), earlier["proposer"]
        else:
            if self.proposer is None:
                boxes, finder = self.engine.find(picture(), request.name), self.engine.finder
            else:
                boxes = named_boxes(self.proposer(Image.fromarray(picture().flat)), "the proposer's result")
                finder = code_name(self.proposer)
            if not boxes:
                log.warning("%s: no boxes were found; add some to its %s and repeat the command", request.name, BOXES)
        return self.engine.completed(boxes), finder

    def _keeps_boxes(self, earlier: dict[str, Any]) -> bool:
        """Return whether to reuse the earlier result's boxes, with any edits."""
        if self.proposer is not None:
            return bool(earlier["proposer"] == code_name(self.proposer))
        # Boxes that another model found, and that nobody corrected, are found again by this model.
        found_by_another = is_default_finder(earlier["proposer"]) and earlier["proposer"] != self.engine.finder
        return earlier["edited"] or not found_by_another

    def _digest(self, image: str, boxes: Sequence[NamedBox], prompt: str) -> str:
        """Return a digest of everything that the result depends on."""
        # Kinds and OCR enter only when they are used, so that results made without them stay up to date.
        entries = [tuple(entry) if entry.kind else (entry.box, entry.name) for entry in boxes]
        settings = [*self.engine.settings, self.seed] + (["ocr"] if self.read_words else [])
        return digest_of(image, entries, prompt, settings)


def _scaled(boxes: Sequence[NamedBox], side: int, size: Size) -> list[NamedBox]:
    """Convert boxes from a square canvas of `side` pixels to the picture's own pixels."""
    scaled = [x._asdict() | {"box": [v * size[i % 2] / side for i, v in enumerate(x.box)]} for x in boxes]
    return named_boxes(scaled, "--box-size")
