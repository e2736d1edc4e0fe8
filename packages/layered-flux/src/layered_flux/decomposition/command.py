"""`decompose`."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from layered_flux.decomposition.job import Job, Proposer
from layered_flux.decomposition.proposer import propose_boxes
from layered_flux.decomposition.requests import named_boxes, read_boxes, read_requests
from layered_flux.decomposition.results import FORMATS
from layered_flux.stored import SAMPLING_KEYS, Stored
from trainkeel.errors import UserError
from trainkeel.factories import find_factory, is_factory
from trainkeel.files import PathLike, check_output
from trainkeel.keys import Overrides
from trainkeel.stored import Weights

log = logging.getLogger(__name__)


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
    stored = Stored(model, checkpoint, weights, overrides, SAMPLING_KEYS)
    if prompt and stored.config.model.codec == "pixel":
        log.warning("%s has no text encoder, so the prompt is only kept as the caption", model)
    seed = stored.config.run.seed if seed is None else seed
    job = Job(stored, check_output(out, folder=True), kinds, _proposer(proposer), seed, box_size, offload)
    mine = requests[job.runtime.rank :: job.runtime.size]
    outcomes = {name: x for found in job.runtime.on_all(lambda: job.run(mine, single)) for name, x in found.items()}
    failed = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, str)}
    written = sum(outcome is True for outcome in outcomes.values())
    return {"path": job.out, "written": written, "skipped": len(outcomes) - written - len(failed), "failed": failed}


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
