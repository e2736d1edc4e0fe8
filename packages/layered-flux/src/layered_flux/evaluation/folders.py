"""`score`: result folders against true designs."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from layered_flux.boxes import rescale
from layered_flux.data.files import DesignFiles, read_design
from layered_flux.data.samples import Sample
from layered_flux.decomposition.requests import folder_names
from layered_flux.decomposition.results import read_result
from layered_flux.design import Layer
from layered_flux.evaluation.tally import Tally
from layered_flux.pictures import resized
from trainkeel.errors import UserError
from trainkeel.files import PathLike
from trainkeel.progress import Progress

if TYPE_CHECKING:
    from torch import nn


def evaluate(
    truth_dir: PathLike,
    predicted_dir: PathLike,
    *,
    features: "str | nn.Module | None" = None,
    feature_weights: PathLike | None = None,
) -> dict[str, Any]:
    """Score the result of each true design, which is the folder of its name. A missing one is an error.

    Args:
        features: Also compute `Layer FID` and `Composite FID`, with this network, such as inception.
    """
    truths = DesignFiles.below(truth_dir, "the truth")
    folders = [Path(predicted_dir, name) for name in folder_names([name for name, _ in truths.items])]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise UserError(f"{missing[0]} is missing; {len(missing)} of {len(folders)} designs have no result")
    tally = Tally(features, feature_weights)
    with Progress("scoring", len(folders), unit="designs") as progress:
        for done, ((_, item), folder) in enumerate(zip(truths.items, folders, strict=True), 1):
            truth = item.read(crop=False) if isinstance(item, Sample) else read_design(item)
            given = [entry.box for entry in item.entries] if isinstance(item, Sample) else truth.boxes
            result, windows, merged = read_result(folder, len(truth.layers))
            size = result.size
            boxes = [rescale(box, truth.size, size) for box in given]
            layers = tuple(Layer.at(resized(layer.on_canvas(truth.size), size), 0, 0) for layer in truth.layers)
            truth = replace(truth, background=result.background, layers=layers, flat=resized(truth.image, size))
            tally.add(truth, boxes, result, boxes if windows is None else windows, merged)
            progress.update(done)
    return tally.summary()
