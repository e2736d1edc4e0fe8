"""`eval`: a model on held-out designs."""

from dataclasses import replace
from typing import Any

from torch import nn

from layered_flux.configure import PATH_KEYS
from layered_flux.evaluation.tally import Tally
from layered_flux.stored import SAMPLING_KEYS, Stored, dtype_of
from layered_flux.data.sources import GENERATED_FOR_EVAL, Designs, open_data, open_designs, spread
from trainkeel.commands import Weights
from trainkeel.config import Overrides, refuse_idle
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.logs import Progress
from trainkeel.vision.commands import refuse_seen_examples

EVAL_KEYS = ("data.source", "data.eval_source", "synth.", "eval.test_designs", "run.seed", *SAMPLING_KEYS)


def evaluate_model(
    path: PathLike,
    *,
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    overrides: Overrides = (),
    data: object = None,
    features: str | nn.Module | None = None,
    feature_weights: PathLike | None = None,
    offload: bool = False,
    allow_code: bool = False,
) -> dict[str, Any]:
    """Score a run or an export, and the baselines, on its held-out designs.

    Args:
        data: Other designs, all of which are scored; as is a `data.source` among the overrides.
        features: As for `evaluate`.
        allow_code: Import the `module:factory` that the model names for its data or its scores.
    """
    stored = Stored(path, checkpoint, weights, overrides, EVAL_KEYS, allow_code)
    config, runtime, designs = stored.config, stored.runtime(), _designs(stored, data)
    tally = Tally(features, feature_weights, str(runtime.device))
    model = stored.model(runtime.device, dtype_of(runtime), offload)
    mine = spread(len(designs), config.eval.test_designs)[runtime.rank :: runtime.size]

    def score() -> None:
        with Progress("scoring", len(mine), unit="designs", show=runtime.is_main) as progress:
            for done, index in enumerate(mine, 1):
                truth = designs[index]
                try:
                    result = model.decompose(truth.image, truth.boxes, truth.caption, seed=config.run.seed)
                except UserError as error:
                    raise UserError(f"{truth.name or f'design {index}'}: {error}") from error
                tally.add(truth, truth.boxes, result, True, result.boxes)
                progress.update(done)

    runtime.on_all(score)
    return tally.summary(runtime) | {"data": designs.name, "step": stored.checkpoint.step}


def _designs(stored: Stored, data: object) -> Designs:
    keys = stored.config.data
    if data is not None:
        return open_designs(data, "data")
    if source := keys.eval_source or keys.source:
        refuse_idle(stored.changed, ["synth"], f"on the designs of {source}")
    refuse_seen_examples(stored.trained.data, stored.config.data)  # type: ignore[arg-type]
    stored.refuse_unnamed_code(["data.eval_source" if keys.eval_source else "data.source"])
    if keys.eval_source:
        return open_designs(keys.eval_source, "data.eval_source")
    if keys.source and "data.source" in stored.changed:
        return open_designs(keys.source, "data.source", keys.source_kwargs)
    if not keys.source and "data.source" not in stored.checkpoint.about.get("identity", {}):
        raise UserError(f"{stored.path} was imported, and names no data; add data.source=DESIGNS")
    refuse_idle(stored.changed, ["synth.count"], "on eval; set eval.test_designs")
    config = stored.config
    if stored.changed & {f"synth.{key}" for key in PATH_KEYS["synth"]}:  # Other files, all of which count.
        config = replace(config, data=replace(keys, eval_fraction=0))
    return open_data(config, generated=config.eval.test_designs or GENERATED_FOR_EVAL)[1]
