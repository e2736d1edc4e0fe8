"""What the packages' `score` commands share: the anomaly score, its p-value, and the files. This needs torch."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkeel.errors import RunError, UserError
from trainkeel.io.atomic import PathLike, atomic_file, check_output
from trainkeel.io.csv_text import csv_bytes
from trainkeel.torch import Runtime, in_turns
from trainkeel.vision.commands.output import write_images
from trainkeel.vision.commands.stored import ImageModel
from trainkeel.vision.data.image_set import ImageSet
from trainkeel.vision.data.splits import repeats_training_images
from trainkeel.vision.data.subsets import Subset
from trainkeel.vision.sources.dispatch import without_built_in

log = logging.getLogger(__name__)
LEVEL = 0.05  # An image counts as unusual below this p-value.
MAX_REFERENCE = 5000  # More held-out images would take time, and hardly move a p-value near the level.
SHEET_IMAGES, SHEET_COLUMNS = 32, 8
SMALLEST_ERROR = 1e-10  # The logarithm of a perfect reconstruction's error stays finite.
PLAIN_MARGIN = 2.0  # A lack of contrast counts from this many standard deviations on.
Table = dict[str, np.ndarray]


@dataclass(frozen=True)
class Measurements:
    """What a model measures on each image.

    Attributes:
        columns: Their names. A name that ends in `mse` is a mean squared error, as from `squared_error`.
        evidence: Those of them that are high for an unusual image, and so make up its anomaly score.
        batches: Yields this rank's batches of images, each with a tensor [B] for every column. It refuses images that
            the model does not take.
    """

    columns: Sequence[str]
    evidence: Sequence[str]
    batches: Callable[[Subset], Iterator[tuple[Tensor, Sequence[Tensor]]]]


def squared_error(guess: Tensor, images: Tensor) -> Tensor:
    """Return the mean squared error [B] of a guess at images [B, C, H, W] in [-1, 1], on a scale from 0 to 1."""
    return ((guess.clamp(-1, 1) - images) / 2).square().mean((1, 2, 3))


def score_images(
    stored: ImageModel[Any],
    runtime: Runtime,
    out: PathLike | None,
    source: object | None,
    split: str | None,
    reference: object | None,
    measurements: Measurements,
) -> dict[str, Any]:
    """Score images across the ranks, and write the table and a sheet of the most unusual ones, or return the table.

    Args:
        stored: The model, for its data.
        runtime: The ranks that share the work.
        out: A .csv file, or None.
        source: The images to score. None stands for the model's own.
        split: Their split, as for `ImageModel.open_split`.
        reference: Ordinary images that the model was not trained on. None stands for its held-out images.
        measurements: What the model measures.

    Returns:
        `data`, `n`, `reference`, `reference_images`, the number of `unusual` images and the names of the
        `most_unusual`. Besides, the `path` and the `sheet` or, without `out`, the table's columns as `scores`.
    """
    files = None if out is None else _check_files(out, without_built_in([source, reference, *stored.inputs]))
    usual = Subset(_open_reference(stored, reference), MAX_REFERENCE)
    if len(usual) < 2:
        raise UserError(f"{usual.name} has one image, too few to calibrate on; name at least 20 with --reference")
    images = stored.open_split(source, split)
    if 1 / (len(usual) + 1) >= LEVEL:
        log.warning(
            "with %d images in %s, no p-value is below %g; name more with --reference", len(usual), usual.name, LEVEL
        )
    found, expected = (_measured(measurements, part, runtime) for part in (Subset(images, None), usual))
    anomaly, ordinary = (anomaly_scores(part, expected, measurements.evidence) for part in (found, expected))
    table = {"name": [images.item_name(index) for index in range(len(images))], **found, "anomaly": anomaly}
    table["p_value"] = p = p_values(anomaly, ordinary)
    worst = np.argsort(-anomaly, kind="stable")[:SHEET_IMAGES]
    results = {"data": images.name, "n": len(images), "reference": usual.name, "reference_images": len(usual)}
    results |= {"unusual": int((p < LEVEL).sum()), "most_unusual": [images.item_name(i) for i in worst[:SHEET_COLUMNS]]}
    if files is None:
        return results | {"scores": table}
    runtime.on_main(lambda: _write(*files, table, images, worst))
    return results | {"path": files[0], "sheet": files[1]}


def anomaly_scores(found: Table, expected: Table, evidence: Sequence[str]) -> np.ndarray:
    """Return the mean of each image's evidence, in standard deviations of the reference images' `expected` values.

    A blank image is easy for any model, so a variance of its pixels far below the usual ones is evidence too.
    """

    def standardised(name: str) -> np.ndarray:
        values, usual = found[name], expected[name]
        if name.endswith(("mse", "variance")):
            values, usual = np.log(values + SMALLEST_ERROR), np.log(usual + SMALLEST_ERROR)
        return np.asarray((values - usual.mean()) / max(usual.std(), 1e-9))

    too_hard = np.mean([standardised(name) for name in evidence], 0)
    return np.asarray(np.maximum(too_hard, -standardised("variance") - PLAIN_MARGIN))


def p_values(scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return conformal p-values: the share of the reference scores, and of the score itself, that is as high."""
    as_high = len(reference) - np.searchsorted(np.sort(reference), scores)
    return np.asarray((1 + as_high) / (1 + len(reference)))


def _check_files(out: PathLike, inputs: list[object]) -> tuple[Path, Path]:
    table = check_output(out, ".csv", inputs=inputs)
    return table, check_output(table.with_name(f"{table.stem}-unusual.png"), inputs=inputs)


def _open_reference(stored: ImageModel[Any], reference: object | None) -> ImageSet:
    if reference is not None:
        return stored.open_split(reference, "all")
    advice = "name ordinary images that the model has not seen with --reference"
    try:
        data = stored.open_splits()
    except UserError as error:
        raise UserError(f"the model's held-out images cannot be opened ({error}); {advice}") from error
    identity = stored.checkpoint.about.get("identity", {})
    for key, found in {"data.source": data.fingerprint, "data.eval_source": data.held_fingerprint}.items():
        if key in stored.changed and found != identity.get(key):  # Images that were only moved are still the same.
            raise UserError(f"{key} would replace the held-out images that calibrate; use --source or --reference")
    if data.validation.name == "train" or repeats_training_images(data):
        raise UserError(f"this model was trained on all of {data.train.name}; {advice}")
    return data.validation


def _measured(measurements: Measurements, images: Subset, runtime: Runtime) -> Table:
    batches = (
        torch.stack([squared_error(x.mean((2, 3), keepdim=True), x), *columns], 1)
        for x, columns in measurements.batches(images)
    )
    rows = np.concatenate(list(in_turns(batches, len(images), runtime, "scoring"))).astype(np.float64)
    if len(failed := np.flatnonzero(~np.isfinite(rows).all(1))):
        name = images.dataset.item_name(images.indices[failed[0]])
        raise RunError(f"the scores of {name} are not finite; check the model's weights, or try run.precision=fp32")
    return dict(zip(["variance", *measurements.columns], rows.T, strict=True))


def _write(out: Path, sheet: Path, table: dict[str, Any], images: ImageSet, worst: np.ndarray) -> None:
    columns = [np.asarray(column).tolist() for column in table.values()]
    with atomic_file(out) as file:
        file.write(csv_bytes([list(table), *zip(*columns, strict=True)]))
    write_images(sheet, [images.load_batch(worst)["images"]], len(worst), SHEET_COLUMNS, images.intensity_range)
