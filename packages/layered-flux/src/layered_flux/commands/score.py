"""The `score` command: compare result folders with true designs."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from layered_flux.decomposition.requests import META, folder_names, named_boxes, read_boxes
from layered_flux.decomposition.results import BOXES, read_result
from layered_flux.designs.boxes import FIRST_LAYER, Box, snap
from layered_flux.evaluation.published_scores import windows_of
from layered_flux.evaluation.scorer import Scorer
from layered_flux.formats.files import DesignFiles, read_design
from layered_flux.formats.records import read_object
from layered_flux.formats.samples import Sample
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.logs import Progress
from trainkeel.scopes import restores_settings

if TYPE_CHECKING:
    from torch import nn


@restores_settings
def evaluate(
    truth_dir: PathLike,
    predicted_dir: PathLike,
    *,
    features: "str | nn.Module | None" = None,
    feature_weights: PathLike | None = None,
) -> dict[str, Any]:
    """Score result folders against true designs, beside the baselines.

    A result's layers are composited again and measured at the size of the truth. If the result was made from the true
    boxes, layer i is scored against layer i. Otherwise the layers are paired by their overlap.

    Args:
        truth_dir: The true designs: sample folders, PSD files or OpenRaster files.
        predicted_dir: The folder that holds a result folder named after each design.
        features: Also compute `Layer FID` and `Composite FID` with this network, such as inception.
        feature_weights: A file with that network's weights, to use instead of a download.

    Returns:
        The scores by name, such as `alpha_iou` and `Layer PSNR`, with `by_type` for each kind of layer and `baselines`
            for the methods that use no model.

    Raises:
        UserError: If a design has no result, or a file cannot be read.
    """
    truths = DesignFiles.below(truth_dir, "the truth")
    folders = [Path(predicted_dir, name) for name in folder_names([name for name, _ in truths.items])]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise UserError(f"{missing[0]} is missing; {len(missing)} of {len(folders)} designs have no result")
    scorer = Scorer(features, feature_weights)
    with Progress("scoring", len(folders), unit="designs") as progress:
        for done, ((_, item), folder) in enumerate(zip(truths.items, folders, strict=True), 1):
            if isinstance(item, Sample):
                truth, given = item.read(crop=False), [entry.box for entry in item.entries]
            else:
                truth = read_design(item)
                given = truth.boxes
            boxes = [snap(box, truth.size, 1) for box in given]
            result, slots = read_result(folder, truth.size), _stated_slots(folder)
            if (folder / BOXES).is_file():
                by_index = [tuple(map(round, entry.box)) for entry in read_boxes(folder / BOXES)] == given
            else:  # The original project writes no boxes.json.
                by_index = slots is not None and slots == windows_of(boxes, truth.size, slots)
            scorer.add(truth, boxes, result, by_index and len(result.layers) == len(boxes), slots)
            progress.update(done)
    return scorer.summary()


def _stated_slots(folder: Path) -> list[Box] | None:
    """Return the layer boxes that the result's metadata states, or None if it states none."""
    slots = read_object(folder / META).get("boxes") if (folder / META).is_file() else None
    if slots is None:
        return None
    boxes = (entry.box for entry in named_boxes(slots, str(folder / META))[FIRST_LAYER:])
    return [(round(x0), round(y0), round(x1), round(y1)) for x0, y0, x1, y1 in boxes]
