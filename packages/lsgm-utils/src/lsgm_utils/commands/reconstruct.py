"""The `reconstruct` command, which passes images through a model's autoencoder."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lsgm_utils.evaluation.reader import Reader
from lsgm_utils.models.building import Networks
from lsgm_utils.models.tile_codec import LatentCodec
from lsgm_utils.stored import Stored, require_shape
from trainkeel.commands import Weights
from trainkeel.config import Overrides
from trainkeel.io import PathLike
from trainkeel.scopes import restores_settings
from trainkeel.vision.commands import (
    check_picture_folder,
    check_reconstruct_request,
    reconstruct_pictures,
    write_reconstructions,
)
from trainkeel.vision.data import Subset


@restores_settings
def reconstruct(
    path: PathLike,
    out: PathLike | None = None,
    *,
    source: object | None = None,
    split: str | None = None,
    n: int | None = None,
    full_size: bool = False,
    overrides: Overrides = (),
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    allow_code: bool = False,
    networks: Networks = None,
) -> dict[str, Any]:
    """Encode images without noise, and decode them again.

    Args:
        path: A run folder, a checkpoint or an export.
        out: A .png, which shows each image above its reconstruction, or an .npz with `arr_0` and the images' `names`.
            With `full_size`, a new or an empty folder.
        source: The images, as for `data.source` or as an array or a dataset. By default they are the model's own data.
        split: "train", "validation", "test" or "all". The default is all of a `source`, and otherwise "test".
        n: The largest number of images, which are evenly spaced. The default is 32 for a .png, and otherwise all.
        full_size: Whether to keep each picture's own size, by running the model over tiles of it.
        overrides: Changes to the `data.` keys.
        checkpoint: "best", "last" or a step.
        weights: "ema", "raw", or "auto" for the EMA weights where there are any.
        allow_code: Whether to import a `module:factory` that the stored config names.
        networks: Your own networks, as for `train` and `train_prior`, to load the weights into.

    Returns:
        A summary of what was written. Without `out`, it holds the reconstructions as `images`.

    Raises:
        UserError: If the model has no autoencoder, the images do not fit it, or `out` would replace an input.
    """
    stored = Stored(path, checkpoint, weights, overrides, ["data."], allow_code)
    config, runtime = stored.config, stored.runtime()
    model = stored.image_model(networks).to(runtime.device)
    if full_size:
        folder, codec = check_picture_folder(out, [source, *stored.inputs]), LatentCodec(model, runtime)
        pictures = require_shape(stored.open_whole(source, split), model.vae)
        return reconstruct_pictures(codec, pictures, n, folder, runtime)
    out = check_reconstruct_request(out, n, [source, *stored.inputs])
    whole = require_shape(stored.open_split(source, split, default="test"), model.vae)

    def reconstruct_batches(images: Subset) -> Iterator[Tensor]:
        for x, thresholds, _ in Reader(images, config, runtime).batches(model.vae):
            with runtime.autocast():
                fake = model.reconstruct(x, thresholds)
            yield torch.stack([x, fake], 1)

    return write_reconstructions(whole, n, out, runtime, reconstruct_batches)
