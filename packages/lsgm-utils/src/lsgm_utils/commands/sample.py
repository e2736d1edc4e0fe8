"""The `sample` command, which draws new images or latents from a model."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from lsgm_utils.config import refuse_idle_keys
from lsgm_utils.models.building import Networks
from lsgm_utils.models.lsgm import LSGM
from lsgm_utils.stored import Stored
from trainkeel.commands import Weights
from trainkeel.config import Overrides
from trainkeel.errors import RunError, UserError
from trainkeel.io import PathLike, check_output, write_npz
from trainkeel.torch import Runtime, in_turns
from trainkeel.vision.commands import check_image_file, check_sample_count, seeded_batches, write_samples


def draw_samples(model: LSGM, count: int, seed: int, batch_size: int, runtime: Runtime) -> Iterator[Tensor]:
    """Yield this rank's batches of `count` samples. Each batch has its own seed, so the ranks do not change them."""
    for rows, generator in seeded_batches(count, seed, batch_size, runtime):
        size = rows.stop - rows.start
        with runtime.autocast():  # With batch statistics, the last batch must be drawn whole too.
            samples = model.sample(batch_size if model.sampling.batch_statistics else size, generator=generator)[:size]
        if not samples.isfinite().all():  # Converting them to integers would hide the failure.
            raise RunError("some samples hold NaN or infinity; lower sampling.temperature")
        yield samples


def sample(
    path: PathLike,
    n: int = 64,
    out: PathLike | None = None,
    *,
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
        seed: The seed of the noise.
        temperature: Replaces `sampling.temperature`.
        overrides: Changes to the `sampling.` keys.
        checkpoint: "best", "last" or a step.
        weights: "ema", "raw", or "auto" for the EMA weights where there are any.
        allow_code: Whether to import a `module:factory` that the stored config names.
        networks: Your own networks, as for `train` and `train_prior`, to load the weights into.

    Returns:
        `n`, `seed`, `temperature` and the `path` that was written. Without `out`, the samples take its place: as
        `images` [n, H, W, C], or as `latents` in the units of the array.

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
    batches = draw_samples(model, n, seed, config.eval.batch_size, runtime)
    results: dict[str, Any] = {"n": n, "seed": seed, "temperature": model.sampling.temperature}
    if model.vae is not None:
        out = check_image_file(out, n, model.vae.shape, stored.inputs)
        return results | write_samples(batches, n, out, runtime, stored.intensity_range, int(np.ceil(n**0.5)))
    latents = in_turns(batches, n, runtime, "sampling")
    if out is None:
        return results | {"latents": np.concatenate(list(latents))}
    file = check_output(out, ".npz", inputs=stored.inputs)
    runtime.stream_to_main(latents, lambda chunks: write_npz(file, "arr_0", n, chunks, {}))
    return results | {"path": file}
