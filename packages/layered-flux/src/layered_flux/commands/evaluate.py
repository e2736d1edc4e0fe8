"""The `eval` command: score a model on held-out designs."""

from dataclasses import replace
from typing import Any

from torch import nn

from layered_flux.config import PATH_KEYS
from layered_flux.data.sources import GENERATED_FOR_EVAL, Designs, open_data, open_designs, spread
from layered_flux.evaluation.scorer import Scorer
from layered_flux.stored import SAMPLING_KEYS, Stored, dtype_of
from trainkeel.commands import Weights
from trainkeel.config import Overrides, refuse_idle
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.logs import Progress
from trainkeel.notebook import as_table
from trainkeel.scopes import restores_settings
from trainkeel.vision.commands import refuse_seen_examples

EVAL_KEYS = ("data.source", "data.eval_source", "synth.", "eval.test_designs", "run.seed", *SAMPLING_KEYS)


@restores_settings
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
    """Score a run or an export on its held-out designs, beside the baselines. The model is given the true boxes.

    Args:
        path: The folder of a run, a checkpoint or an export.
        checkpoint: `best`, `last` or a step.
        weights: `auto` or `raw`. This package keeps no EMA weights.
        overrides: Changes to the data, the generator or the sampling. All designs of a new `data.source` are scored.
        data: Other designs to score, none of which is held back: a path or a sequence of `Design`s.
        features: Also compute `Layer FID` and `Composite FID` with this network, such as inception.
        feature_weights: A file with that network's weights, to use instead of a download.
        offload: Keep a FLUX model's blocks and text encoders in CPU memory, and move each to the device as it runs.
        allow_code: Allow importing the `module:factory` that the stored config names for its data.

    Returns:
        The scores that `evaluate` returns, with the name of the `data` and the checkpoint's `step`.

    Raises:
        UserError: If the model or the data cannot be read, or a design has more layers than the model holds.
    """
    stored = Stored(path, checkpoint, weights, overrides, EVAL_KEYS, allow_code)
    config, runtime = stored.config, stored.runtime()
    designs = _designs_to_score(stored, data)
    scorer = Scorer(features, feature_weights, str(runtime.device))
    model = stored.model(runtime.device, dtype_of(runtime), offload)
    indices = spread(len(designs), config.eval.test_designs)[runtime.rank :: runtime.size]

    def score() -> None:
        with Progress("scoring", len(indices), unit="designs", show=runtime.is_main) as progress:
            for done, index in enumerate(indices, 1):
                truth = designs[index]
                try:
                    result = model.decompose(truth.image, truth.boxes, truth.caption, seed=config.run.seed)
                except UserError as error:
                    raise UserError(f"{truth.name or f'design {index}'}: {error}") from error
                scorer.add(truth, truth.boxes, result, by_index=True, slots=result.boxes)
                progress.update(done)

    runtime.on_all(score)
    return as_table(scorer.summary(runtime) | {"data": designs.name, "step": stored.checkpoint.step})


def _designs_to_score(stored: Stored, data: object) -> Designs:
    """Open `data`, or a source that the overrides name, or else the designs that the run held out."""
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
    # The model has seen none of the files in a new asset folder, so nothing needs to be held out.
    if stored.changed & {f"synth.{key}" for key in PATH_KEYS["synth"]}:
        config = replace(config, data=replace(keys, eval_fraction=0))
    return open_data(config, generated=config.eval.test_designs or GENERATED_FOR_EVAL)[1]
