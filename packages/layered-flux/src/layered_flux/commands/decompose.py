"""`decompose`."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from layered_flux.decomposition.engines import open_engine
from layered_flux.decomposition.job import Job, Proposer
from layered_flux.decomposition.naming import WordReader
from layered_flux.decomposition.requests import named_boxes, read_boxes, read_requests
from layered_flux.decomposition.results import FORMATS
from layered_flux.posters.filling.complete import Inpainter
from trainkeel.commands import Weights, find_factory, is_factory
from trainkeel.config import Overrides
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output

log = logging.getLogger(__name__)


def decompose(
    source: PathLike,
    model: PathLike | None = None,
    out: PathLike | None = None,
    *,
    boxes: PathLike | Sequence[Any] | None = None,
    prompt: str | None = None,
    formats: str | Sequence[str] = "png",
    proposer: str | Proposer | None = None,
    inpainter: str | Inpainter | None = None,
    ocr: bool = False,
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
        model: A run or an export. Without one, the built-in poster splitter is used.
        out: Must be given.
        boxes: A JSON file or its content, for every picture that has no boxes of its own.
        prompt: For every picture that has no caption of its own.
        formats: Any of png, psd, ora and svg.
        proposer: Finds the boxes that nobody gave, in place of the model's own way; a function or `module:function`.
        inpainter: Fills in what layers hid, for the poster splitter. It is a function from an image, uint8 [H, W, 3],
            and a mask, bool [H, W], to the image with the mask filled in; or a `module:factory` that returns one.
        ocr: Name text layers by their words. It needs the extra `ocr`.
        box_size: The given boxes are for a canvas of this width and height, and not in the picture's pixels.
        start, end: The requests to do, from 1 and inclusive.

    Returns:
        How many were `written` and `skipped`, the reason for each that `failed`, and the `doubtful` layers of each
        result that has any.
    """
    if out is None:
        raise UserError("decompose needs out, the folder for the results")
    kinds = _formats(formats)
    if start < 1 or (end is not None and end < start) or (box_size is not None and box_size < 1):
        raise UserError("--start and --box-size must be at least 1, and --end at least --start")
    requests = read_requests(source, image_dir, out)
    single = requests[0].image == Path(source)
    if not (requests := requests[start - 1 : end]):
        raise UserError(f"--start {start} is past the last request in {source}")
    if box_size and boxes is None and all(request.boxes is None for request in requests):
        raise UserError("--box-size has no effect without boxes")
    if boxes is not None:
        if all(request.boxes is not None for request in requests):
            raise UserError(f"--boxes has no effect: everything in {source} has its own")
        given = read_boxes(boxes) if isinstance(boxes, str | os.PathLike) else named_boxes(boxes, "boxes")
        requests = [replace(request, boxes=given) if request.boxes is None else request for request in requests]
    if proposer and all(request.boxes is not None for request in requests):
        raise UserError("--proposer has no effect: every picture has boxes")
    if prompt and all(request.prompt for request in requests):
        raise UserError(f"--prompt has no effect: everything in {source} has its own caption")
    requests = [replace(request, prompt=request.prompt or prompt or "") for request in requests]
    engine = open_engine(model, checkpoint, weights, overrides, offload, inpainter)
    if prompt and not engine.reads_prompts:
        log.warning("%s has no text encoder, so the prompt is only kept as the caption", model or "the splitter")
    # Results may lie beside their pictures, so a folder of pictures is no input here. Each result's folder is checked.
    inputs = [*engine.inputs, boxes, *([] if Path(source).is_dir() else [source])]
    out, seed = check_output(out, folder=True, inputs=inputs), engine.seed if seed is None else seed
    job = Job(engine, out, kinds, _proposer(proposer), seed, box_size, WordReader() if ocr else None)
    mine = requests[engine.runtime.rank :: engine.runtime.size]
    outcomes = {name: x for found in engine.runtime.on_all(lambda: job.run(mine, single)) for name, x in found.items()}
    failed = {name: outcome.failure for name, outcome in outcomes.items() if outcome.failure is not None}
    written = sum(outcome.written for outcome in outcomes.values())
    return {
        "path": out,
        "written": written,
        "skipped": len(outcomes) - written - len(failed),
        "failed": failed,
        "doubtful": {name: list(outcome.doubts) for name, outcome in outcomes.items() if outcome.doubts},
    }


def _formats(formats: str | Sequence[str]) -> list[str]:
    kinds = sorted({kind.strip().lower() for kind in (formats.split(",") if isinstance(formats, str) else formats)})
    if not kinds or any(kind not in FORMATS for kind in kinds):
        raise UserError(f"--format {','.join(kinds)}: expected any of {','.join(FORMATS)}")
    return kinds


def _proposer(proposer: str | Proposer | None) -> Proposer | None:
    if not isinstance(proposer, str):
        return proposer
    if not is_factory(proposer):
        raise UserError(f"--proposer {proposer}: expected module:function")
    return find_factory(proposer, "--proposer")
