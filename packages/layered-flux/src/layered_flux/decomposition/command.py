"""`decompose`."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from layered_flux.decomposition.proposer import propose_boxes
from layered_flux.decomposition.requests import NamedBox, Request, named_boxes, read_boxes, read_requests, with_names
from layered_flux.decomposition.results import BOXES, FORMATS, check_replaceable, earlier_request, write_result
from layered_flux.digests import digest_of
from layered_flux.models.model import LayeredFlux
from layered_flux.pictures import on_grey, read_rgba, size_of
from layered_flux.stored import SAMPLING_KEYS, Stored, dtype_of
from trainkeel.errors import UserError
from trainkeel.factories import find_factory, is_factory
from trainkeel.files import PathLike, check_output, sha256
from trainkeel.progress import Progress
from trainkeel.vision.keys import Overrides
from trainkeel.vision.layout import reading
from trainkeel.vision.trained import Weights

log = logging.getLogger(__name__)
Proposer = Callable[[Image.Image], Any]  # From the picture in RGB to boxes, in either form of a boxes file.


def decompose(
    source: PathLike,
    model: PathLike,
    out: PathLike,
    *,
    boxes: PathLike | Sequence[Any] | None = None,
    prompt: str | None = None,
    formats: str | Sequence[str] = "png",
    proposer: str | Proposer | None = None,
    seed: int | None = None,
    box_size: int | None = None,
    image_dir: PathLike | None = None,
    start: int = 1,
    end: int | None = None,
    offload: bool = False,
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Write a result folder in `out` for an image, for each in a folder, or for each request in a JSONL file.

    A result that is up to date is skipped. In a batch, a picture that fails is listed and the rest go on.

    Args:
        model: A run or an export.
        boxes: A JSON file or its content, for every picture that has no boxes of its own.
        prompt: For every picture that has no caption of its own.
        proposer: Finds the boxes that nobody gave, in place of `propose_boxes`; a function or `module:function`.
        box_size: The given boxes are for a canvas of this width and height, and not in the picture's pixels.
        start, end: The requests to do, from 1 and inclusive.

    Returns:
        How many were `written` and `skipped`, and the reason for each that `failed`.
    """
    kinds = _formats(formats)
    if start < 1 or (end is not None and end < start) or (box_size is not None and box_size < 1):
        raise UserError("--start and --box-size must be at least 1, and --end at least --start")
    requests = read_requests(source, image_dir)
    single = requests[0].image == Path(source)
    if not (requests := requests[start - 1 : end]):
        raise UserError(f"--start {start} is past the last request in {source}")
    if boxes is not None:
        if all(request.boxes is not None for request in requests):
            raise UserError(f"--boxes has no effect: everything in {source} has its own")
        given = (
            read_boxes(boxes)
            if isinstance(boxes, str) or not isinstance(boxes, Sequence | np.ndarray)
            else named_boxes(boxes, "boxes")
        )
        requests = [replace(request, boxes=given) if request.boxes is None else request for request in requests]
    requests = [replace(request, prompt=request.prompt or prompt or "") for request in requests]
    stored = Stored(model, checkpoint, weights, overrides, SAMPLING_KEYS)
    if prompt and stored.config.model.codec == "pixel":
        log.warning("%s has no text encoder, so the prompt is only kept as the caption", model)
    seed = stored.config.run.seed if seed is None else seed
    job = _Job(stored, check_output(out, folder=True), kinds, _proposer(proposer), seed, box_size, offload)
    mine = requests[job.runtime.rank :: job.runtime.size]
    outcomes = {name: x for found in job.runtime.on_all(lambda: job.run(mine, single)) for name, x in found.items()}
    failed = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, str)}
    written = sum(outcome is True for outcome in outcomes.values())
    return {"out": job.out, "written": written, "skipped": len(outcomes) - written - len(failed), "failed": failed}


def _formats(formats: str | Sequence[str]) -> list[str]:
    kinds = sorted({kind.strip().lower() for kind in (formats.split(",") if isinstance(formats, str) else formats)})
    if not kinds or any(kind not in FORMATS for kind in kinds):
        raise UserError(f"--format {','.join(kinds)}: expected any of {','.join(FORMATS)}")
    return kinds


def _proposer(proposer: str | Proposer | None) -> Proposer:
    if not isinstance(proposer, str):
        return proposer or propose_boxes
    if not is_factory(proposer):
        raise UserError(f"--proposer {proposer}: expected module:function")
    return find_factory(proposer, "--proposer")


class _ModelError(UserError):
    """No picture's fault, so it ends a batch."""


@dataclass
class _Job:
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
        with Progress(
            "decomposing", len(requests), unit="images", show=self.runtime.is_main and not single
        ) as progress:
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
        same = earlier.get("digest") == digest
        if same and earlier["complete"] and set(self.formats) <= set(earlier["formats"]):
            return False
        check_replaceable(folder, boxes)
        if request.image.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{request.image} lies in its own result folder; choose another --out")
        pixels = on_grey(read_rgba(request.image)) if pixels is None else pixels
        names, model = [box.name for box in boxes], self.model
        design = model.decompose(pixels, [box.box for box in boxes], request.prompt, names=names, seed=self.seed)
        formats = sorted({*self.formats, *earlier.get("formats", ())})  # None that is there is dropped.
        about = {"image": image, "proposer": finder if request.boxes is None else None, "formats": formats}
        write_result(design, boxes, folder, formats, about | {"digest": digest})
        return True

    def _scaled(self, boxes: Sequence[NamedBox], pixels: np.ndarray) -> list[NamedBox]:
        size, side = size_of(pixels), self.box_size or 1
        scaled = [{"box": [v * size[i % 2] / side for i, v in enumerate(box)], "name": name} for box, name in boxes]
        return named_boxes(scaled, "--box-size")

    def _proposed(self, pixels: np.ndarray, request: Request) -> list[NamedBox]:
        found, limit = self.proposer(Image.fromarray(pixels)), self.stored.config.model.slots - 2
        if self.proposer is propose_boxes and len(found) > limit:
            log.warning(
                "%s: the model holds %d layers, so only the largest of %d are kept", request.name, limit, len(found)
            )
            found = found[:limit]
        boxes = named_boxes(found, "the proposer's result")
        if not boxes:
            log.warning("%s: no boxes were found; add some to its %s and repeat the command", request.name, BOXES)
        return boxes
