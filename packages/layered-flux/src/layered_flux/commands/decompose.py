"""The `decompose` command: split flat pictures into layers, and write a result folder for each."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from layered_flux.decomposition.engines import open_engine
from layered_flux.decomposition.job import Job, Proposer
from layered_flux.decomposition.naming import WordReader
from layered_flux.decomposition.requests import Request, named_boxes, read_boxes, read_requests
from layered_flux.decomposition.results import FORMATS
from layered_flux.posters.filling.complete import Inpainter
from trainkeel.commands import Weights, find_factory, is_factory
from trainkeel.config import Overrides
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output
from trainkeel.scopes import restores_settings

log = logging.getLogger(__name__)


@restores_settings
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
    """Split pictures into layers, and write a result folder for each.

    A result that is up to date is skipped. In a batch, a picture that fails is reported and the others go on.

    Args:
        source: An image, a folder of images or of sample folders, or a JSONL file of requests.
        model: A run or an export. Without one, the built-in poster splitter is used.
        out: The folder for the results. It is required.
        boxes: A JSON file of boxes, or its content, for every picture that has no boxes of its own.
        prompt: The caption for every picture that has none of its own.
        formats: Any of png, psd, ora and svg, as a list or separated by commas.
        proposer: A function, or `module:function`, that finds boxes instead of the model where none are given.
        inpainter: For the poster splitter, a function that fills in hidden parts, or a `module:factory` that returns
            one. It maps an image, uint8 [H, W, 3], and a mask, bool [H, W], to the filled image.
        ocr: Name text layers by their words. This needs the extra `ocr`.
        seed: The seed of every picture. The default is the model's `run.seed`.
        box_size: The given boxes are for a square canvas with this side, instead of in the picture's pixels.
        image_dir: The folder of the images that a JSONL file names. By default they lie beside it.
        start: The first request to do, counted from 1.
        end: The last request to do, inclusive.
        offload: Keep a FLUX model's blocks and text encoders in CPU memory, and move each to the device as it runs.
        checkpoint: `best`, `last` or a step.
        weights: `auto` or `raw`. This package keeps no EMA weights.
        overrides: Changes to `sampling.` keys, `model.size`, `base.` paths, `run.device` or `run.precision`.

    Returns:
        The output `path`, the numbers of results `written` and `skipped`, the reason for each picture that `failed`,
            and the `doubtful` layers of each result that has any.

    Raises:
        UserError: If an argument is invalid or has no effect, the model cannot be loaded, or a single image fails.
    """
    if out is None:
        raise UserError("decompose needs out, the folder for the results")
    formats = _checked_formats(formats)
    if start < 1 or (end is not None and end < start) or (box_size is not None and box_size < 1):
        raise UserError("--first and --box-size must be at least 1, and --end at least --first")
    requests = read_requests(source, image_dir, out)
    single = requests[0].image == Path(source)
    requests = requests[start - 1 : end]
    if not requests:
        raise UserError(f"--first {start} is past the last request in {source}")
    if box_size and boxes is None and all(request.boxes is None for request in requests):
        raise UserError("--box-size has no effect without boxes")
    requests = _with_defaults(requests, boxes, prompt, source)
    if proposer and all(request.boxes is not None for request in requests):
        raise UserError("--proposer has no effect: every picture has boxes")

    engine = open_engine(model, checkpoint, weights, overrides, offload, inpainter)
    if prompt and not engine.reads_prompts:
        log.warning("%s has no text encoder, so the prompt is only kept as the caption", model or "the splitter")
    # Results may lie beside their pictures, so a folder of pictures does not count as an input here. The job checks
    # each result's own folder instead.
    inputs = [*engine.inputs, boxes, None if Path(source).is_dir() else source]
    out = check_output(out, folder=True, inputs=inputs)
    seed = engine.seed if seed is None else seed
    job = Job(engine, out, formats, _proposer(proposer), seed, box_size, WordReader() if ocr else None)

    own_requests = requests[engine.runtime.rank :: engine.runtime.size]
    by_rank = engine.runtime.on_all(lambda: job.run(own_requests, single))
    outcomes = {name: outcome for found in by_rank for name, outcome in found.items()}
    failed = {name: outcome.failure for name, outcome in outcomes.items() if outcome.failure is not None}
    written = sum(outcome.written for outcome in outcomes.values())
    return {
        "path": out,
        "written": written,
        "skipped": len(outcomes) - written - len(failed),
        "failed": failed,
        "doubtful": {name: list(outcome.doubts) for name, outcome in outcomes.items() if outcome.doubts},
    }


def _with_defaults(
    requests: list[Request], boxes: PathLike | Sequence[Any] | None, prompt: str | None, source: PathLike
) -> list[Request]:
    """Give `boxes` and `prompt` to the requests that lack their own. Refuse either if no request would use it."""
    if boxes is not None:
        if all(request.boxes is not None for request in requests):
            raise UserError(f"--boxes has no effect: everything in {source} has its own")
        given = read_boxes(boxes) if isinstance(boxes, str | os.PathLike) else named_boxes(boxes, "boxes")
        requests = [replace(request, boxes=given) if request.boxes is None else request for request in requests]
    if prompt and all(request.prompt for request in requests):
        raise UserError(f"--prompt has no effect: everything in {source} has its own caption")
    return [replace(request, prompt=request.prompt or prompt or "") for request in requests]


def _checked_formats(formats: str | Sequence[str]) -> list[str]:
    given = formats.split(",") if isinstance(formats, str) else formats
    names = sorted({name.strip().lower() for name in given})
    if not names or any(name not in FORMATS for name in names):
        raise UserError(f"--format {','.join(names)}: expected any of {','.join(FORMATS)}")
    return names


def _proposer(proposer: str | Proposer | None) -> Proposer | None:
    if not isinstance(proposer, str):
        return proposer
    if not is_factory(proposer):
        raise UserError(f"--proposer {proposer}: expected module:function")
    return find_factory(proposer, "--proposer")
