"""The `sample` command, which draws new images or latents from a model."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lsgm_utils.commands.guidance import apply_guidance
from lsgm_utils.config import refuse_idle_keys
from lsgm_utils.data.conditions import open_conditions
from lsgm_utils.models.building import Networks
from lsgm_utils.models.lsgm import LSGM
from lsgm_utils.models.prior import ScorePrior
from lsgm_utils.stored import Stored
from trainkeel.commands import Weights
from trainkeel.config import Overrides
from trainkeel.errors import RunError, UserError
from trainkeel.io import PathLike, check_output, write_npz
from trainkeel.notebook import as_table
from trainkeel.scopes import restores_settings
from trainkeel.torch import Runtime, in_turns
from trainkeel.vision.commands import check_image_file, check_sample_count, cycle_classes, seeded_batches, write_samples


def draw_samples(
    model: LSGM,
    count: int,
    seed: int,
    batch_size: int,
    runtime: Runtime,
    conditions: np.ndarray | None = None,
    guide: ScorePrior | None = None,
) -> Iterator[Tensor]:
    """Yield this rank's batches of `count` samples. Each batch has its own seed, so the ranks do not change them.

    The samples cycle through the `conditions`, which are labels [k] or vectors [k, D].
    """
    for rows, generator in seeded_batches(count, seed, batch_size, runtime):
        size = rows.stop - rows.start
        drawn = batch_size if model.sampling.batch_statistics else size  # Batch statistics need a whole last batch.
        given = None
        if conditions is not None:
            given = torch.from_numpy(conditions[(rows.start + np.arange(drawn)) % len(conditions)])
        with runtime.autocast():
            samples = model.sample(drawn, generator=generator, conditions=given, guide=guide)[:size]
        if not samples.isfinite().all():  # Converting them to integers would hide the failure.
            cause = "sampling.temperature" if model.sampling.guidance == 1 else "the guidance or sampling.temperature"
            raise RunError(f"some samples hold NaN or infinity; lower {cause}")
        yield samples


@restores_settings
def sample(
    path: PathLike,
    n: int = 64,
    out: PathLike | None = None,
    *,
    classes: int | str | Sequence[int | str] | None = None,
    vectors: object = None,
    guidance: float | None = None,
    guide: PathLike | None = None,
    seed: int = 0,
    temperature: float | None = None,
    overrides: Overrides = (),
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    allow_code: bool = False,
    networks: Networks = None,
) -> dict[str, Any]:
    """Draw new images from a model, or new latents from a prior that was trained on an array.

    Args:
        path: A run folder, a checkpoint or an export.
        n: The number of samples.
        out: A .png for a grid, or an .npz, which holds the samples as `arr_0`. Latents need an .npz.
        classes: The names or numbers of the classes to cycle through. The default is all. "null" is no condition.
        vectors: For a prior that is conditioned on vectors, those to cycle through: a file or an array, [k, D].
        guidance: Replaces `sampling.guidance`.
        guide: The run, checkpoint or export of a weaker prior on the same latents, for autoguidance.
        seed: The seed of the noise.
        temperature: Replaces `sampling.temperature`.
        overrides: Changes to the `sampling.` keys.
        checkpoint: "best", "last" or a step.
        weights: "ema", "raw", or "auto" for the EMA weights where there are any.
        allow_code: Whether to import a `module:factory` that the stored config names.
        networks: Your own networks, as for `train` and `train_prior`, to load the weights into.

    Returns:
        `n`, `seed`, `temperature` and the `path` that was written. Without `out`, the samples take its place: as
        `images` [n, H, W, C], or as `latents` in the units of the array. A prior on classes adds the number of
        `classes`, and gives the `labels` beside the samples. Guided samples add their `guidance`.

    Raises:
        UserError: If the model cannot be opened, an argument is invalid, or `out` would replace an input.
        RunError: If the solver fails or a sample is not finite.
    """
    check_sample_count(n)
    if temperature is not None and not 0 <= temperature < np.inf:
        raise UserError(f"--temperature must be at least 0, got {temperature}")
    stored = Stored(path, checkpoint, weights, overrides, ["sampling."], allow_code)
    refuse_idle_keys(stored.changed, stored.config)
    config, runtime = stored.config, stored.runtime()
    model = stored.model(networks).to(runtime.device)
    if temperature is not None:
        model.sampling = dataclasses.replace(model.sampling, temperature=temperature)
    weak = apply_guidance(stored, model, guidance, guide)
    conditions = _asked_conditions(model, classes, vectors, n)
    null = conditions is None or (conditions.ndim == 1 and model.prior and conditions.min() == len(model.prior.classes))
    guided = model.sampling.guidance != 1 and (guidance is not None or "sampling.guidance" in stored.changed)
    if null and guided and weak is None:
        raise UserError("guidance has no effect with --class null")
    batches = draw_samples(model, n, seed, config.eval.batch_size, runtime, conditions, weak)
    results: dict[str, Any] = {"n": n, "seed": seed, "temperature": model.sampling.temperature}
    if model.sampling.guidance != 1:
        results["guidance"] = model.sampling.guidance
    columns, arrays = int(np.ceil(n**0.5)), {}
    if conditions is not None and conditions.ndim == 1:
        arrays["labels"] = conditions
        results["classes"] = len(np.unique(conditions))
        if 4 <= results["classes"] <= 16:  # Each class gets a column, if that fits on a page.
            columns = results["classes"]
    inputs = [*stored.inputs, guide, vectors]
    if model.vae is not None:
        out = check_image_file(out, n, model.vae.shape, inputs)
        return write_samples(batches, n, out, runtime, stored.intensity_range, columns, results, **arrays)
    latents = in_turns(batches, n, runtime, "sampling")
    if out is None:
        return as_table(results | {"latents": np.concatenate(list(latents)), **arrays})
    file = check_output(out, ".npz", inputs=inputs)
    runtime.stream_to_main(latents, lambda chunks: write_npz(file, "arr_0", n, chunks, arrays))
    return as_table(results | {"path": file})


def _asked_conditions(
    model: LSGM, classes: int | str | Sequence[int | str] | None, vectors: object, count: int
) -> np.ndarray | None:
    """Return labels [count], or at most `count` vectors to cycle through, or None for no condition."""
    known, size = ((), 0) if model.prior is None else (model.prior.classes, model.prior.vector_size)
    if vectors is not None:
        if not size:
            raise UserError("--vectors needs a prior that was trained with model.conditioning=vector")
        if classes is not None:
            raise UserError("--class and --vectors exclude each other")
        table = open_conditions(vectors, "vector", "--vectors").fitted_to((), size)
        return table.take(np.arange(min(count, len(table))))
    if size and classes is None:
        raise UserError("this prior is conditioned on vectors; give --vectors FILE, or --class null for no condition")
    labels = cycle_classes(classes, known, len(known), count)
    return labels if known else None
