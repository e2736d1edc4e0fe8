"""New images, or latents, from a model."""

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
    """This rank's batches of `count` samples: every `runtime.size`-th, each with a seed of its own."""
    for rows, generator in seeded_batches(count, seed, batch_size, runtime):
        size = rows.stop - rows.start
        with runtime.autocast():  # Batch statistics need a whole batch, also at the end.
            samples = model.sample(batch_size if model.sampling.batch_statistics else size, generator=generator)[:size]
        if not samples.isfinite().all():  # Rounding would turn them into valid pixels.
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
    """Draw `n` images into `out`, a .png grid or an .npz (`arr_0`); without `out`, return them as `images`.

    A prior that was trained on an array gives `latents`, in that array's units.

    Args:
        temperature: In place of `sampling.temperature`.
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
