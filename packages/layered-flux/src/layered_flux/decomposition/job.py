"""Bringing result folders up to date, one picture after another."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from layered_flux.boxes import FIRST_LAYER
from layered_flux.decomposition.proposer import propose_boxes
from layered_flux.decomposition.requests import NamedBox, Request, named_boxes, read_boxes, with_names
from layered_flux.decomposition.results import BOXES, check_replaceable, earlier_request, write_result
from layered_flux.digests import digest_of
from layered_flux.models.model import LayeredFlux
from layered_flux.pictures import on_grey, read_rgba, size_of
from layered_flux.stored import Stored, dtype_of
from trainkeel.errors import UserError
from trainkeel.files import sha256
from trainkeel.progress import Progress
from trainkeel.reading import reading

log = logging.getLogger(__name__)
Proposer = Callable[[Image.Image], Any]  # From the picture in RGB to boxes, in either form of a boxes file.


class _ModelError(UserError):
    """No picture's fault, so it ends a batch."""


@dataclass
class Job:
    """What all pictures of one command share."""

    stored: Stored
    out: Path
    formats: list[str]
    proposer: Proposer
    seed: int
    box_size: int | None
    offload: bool

    def __post_init__(self) -> None:
        self.runtime = self.stored.runtime()
        self._settings = [self.stored.fingerprint, self.runtime.config.precision, self.seed]

    @cached_property
    def model(self) -> LayeredFlux:
        """Loaded when the first picture needs it."""
        try:
            model = self.stored.model(self.runtime.device, dtype_of(self.runtime), self.offload)
            if model.prompts is not None:
                model.prompts("", model.config.text_length)
        except UserError as error:
            raise _ModelError(str(error)) from error
        return model

    def run(self, requests: Sequence[Request], single: bool) -> dict[str, bool | str]:
        """For each: whether it was written, or why it failed."""
        outcomes: dict[str, bool | str] = {}
        show = self.runtime.is_main and not single
        with Progress("decomposing", len(requests), unit="images", show=show) as progress:
            for request in requests:
                try:
                    outcomes[request.name] = self._decompose(request)
                except Exception as error:  # Whatever one picture meets, also in a user's proposer or a full GPU.
                    if single or isinstance(error, _ModelError):
                        raise
                    kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
                    outcomes[request.name] = reason = kind + " ".join(str(error).split())
                    log.error("%s failed: %s", request.name, reason)
                progress.update(len(outcomes))
        return outcomes

    def _decompose(self, request: Request) -> bool:
        folder, boxes = self.out / request.name, request.boxes
        with reading(request.image, "an image"):
            image = sha256(request.image)
        earlier = earlier_request(folder)
        # Where no boxes are given, those of the earlier result hold, with any edits.
        finder = f"{self.proposer.__module__}:{getattr(self.proposer, '__qualname__', type(self.proposer).__name__)}"
        holds = earlier.get("image") == image and (self.proposer is propose_boxes or earlier["proposer"] == finder)
        if boxes is None and holds and (folder / BOXES).exists():
            boxes, finder = read_boxes(folder / BOXES), earlier["proposer"]
        pixels = None
        if boxes is None or (self.box_size and request.boxes):
            pixels = on_grey(read_rgba(request.image))
            boxes = self._proposed(pixels, request) if boxes is None else self._scaled(boxes, pixels)
        boxes = with_names(boxes)
        digest = digest_of(image, [tuple(box) for box in boxes], request.prompt, self._settings)
        if earlier.get("digest") == digest and earlier["complete"] and set(self.formats) <= set(earlier["formats"]):
            return False
        source = str(request.image.resolve())
        if earlier.get("source", source) != source and earlier["image"] != image:
            raise UserError(f"{folder} is the result of another picture, {earlier['source']}; choose another --out")
        check_replaceable(folder, boxes, earlier.get("edited", False))
        if request.image.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{request.image} lies in its own result folder; choose another --out")
        pixels = on_grey(read_rgba(request.image)) if pixels is None else pixels
        names, model = [box.name for box in boxes], self.model
        design = model.decompose(pixels, [box.box for box in boxes], request.prompt, names=names, seed=self.seed)
        formats = sorted({*self.formats, *earlier.get("formats", ())})  # None that is there is dropped.
        about = {"image": image, "proposer": finder if request.boxes is None else None, "formats": formats}
        write_result(
            design,
            boxes,
            folder,
            formats,
            about | {"digest": digest, "source": source, "edited": earlier.get("edited", False)},
        )
        return True

    def _scaled(self, boxes: Sequence[NamedBox], pixels: np.ndarray) -> list[NamedBox]:
        size, side = size_of(pixels), self.box_size or 1
        scaled = [{"box": [v * size[i % 2] / side for i, v in enumerate(box)], "name": name} for box, name in boxes]
        return named_boxes(scaled, "--box-size")

    def _proposed(self, pixels: np.ndarray, request: Request) -> list[NamedBox]:
        found, limit = self.proposer(Image.fromarray(pixels)), self.stored.config.model.slots - FIRST_LAYER
        if self.proposer is propose_boxes and len(found) > limit:
            log.warning("%s: only the largest %d of %d boxes fit the model", request.name, limit, len(found))
            found = found[:limit]
        boxes = named_boxes(found, "the proposer's result")
        if not boxes:
            log.warning("%s: no boxes were found; add some to its %s and repeat the command", request.name, BOXES)
        return boxes
