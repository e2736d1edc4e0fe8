"""Images through a model's autoencoder and back."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lsgm_utils.models.building import Networks
from lsgm_utils.models.encoding import Reader
from lsgm_utils.stored import Stored, require_shape
from trainkeel.commands import Weights
from trainkeel.config import Overrides
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.vision.commands import check_reconstruct_request, write_reconstructions
from trainkeel.vision.data import Subset, workers_for


def reconstruct(
    path: PathLike,
    out: PathLike | None = None,
    *,
    source: object | None = None,
    split: str | None = None,
    n: int | None = None,
    overrides: Overrides = (),
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    allow_code: bool = False,
    networks: Networks = None,
) -> dict[str, Any]:
    """Decode the middle of each image's posterior into `out`; without it, return the results as `images`.

    Args:
        out: A .png with each image above its reconstruction, or an .npz (`arr_0`, and the images' `names`).
        source: By default the model's own data.
        split: train, validation, test or all. The default is all of a `source`, else test.
        n: At most so many, evenly spread; by default 32 for a picture and otherwise all.
    """
    stored = Stored(path, checkpoint, weights, overrides, ["data."], allow_code)
    if "vae" not in stored.info:
        raise UserError(f"{path} is a prior on an array of latents, so it has no autoencoder")
    config, runtime = stored.config, stored.runtime()
    out = check_reconstruct_request(out, n, [source, *stored.inputs])
    model = stored.model(networks).to(runtime.device)
    whole = require_shape(stored.open_split(source, split, default="test"), model.vae)

    def reconstruct_batches(images: Subset) -> Iterator[Tensor]:
        reader = Reader(images, runtime, config.eval.batch_size, workers_for(whole, config.data.workers))
        for x, thresholds, _ in reader.batches(model.vae):
            with runtime.autocast():
                fake = model.reconstruct(x, thresholds)
            yield torch.stack([x, fake], 1)

    return write_reconstructions(whole, n, out, runtime, reconstruct_batches)
