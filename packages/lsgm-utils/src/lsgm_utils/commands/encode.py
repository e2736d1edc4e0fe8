"""The `encode` command, which writes the latents of whole pictures."""

from typing import Any

from lsgm_utils.models.building import Networks
from lsgm_utils.models.tile_codec import LatentCodec
from lsgm_utils.stored import Stored, require_shape
from trainkeel.commands import Weights
from trainkeel.config import Overrides
from trainkeel.io import PathLike
from trainkeel.scopes import restores_settings
from trainkeel.vision.commands import check_picture_folder, encode_pictures


@restores_settings
def encode(
    path: PathLike,
    out: PathLike,
    *,
    source: object | None = None,
    split: str | None = None,
    overrides: Overrides = (),
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    allow_code: bool = False,
    networks: Networks = None,
) -> dict[str, Any]:
    """Write each picture, at its own size, as a grid of latents without noise in an .npz file of its own.

    Args:
        path: A run, a checkpoint or an export.
        out: A new or an empty folder.
        source: The pictures, as a path or in memory. By default, they are the model's own data.
        split: "train", "validation", "test" or "all". The default is "all" with a `source`, and otherwise "test".
        overrides: Values for `data.` keys, `run.device` or `run.precision`.
        checkpoint: "best" (the last, if the run ranks none), "last", or a step.
        weights: "ema" or "raw". "auto" takes the EMA weights where there are any.
        allow_code: Whether to import a `module:factory` that the model's config names.
        networks: Your own networks, as for `train` and `train_prior`, to load the weights into.

    Returns:
        The folder's `path`, the name of the `data`, and the number of pictures `n`.

    Raises:
        UserError: If the model or the pictures cannot be read, the latents are no grid, or `out` is not empty.
    """
    stored = Stored(path, checkpoint, weights, overrides, ["data."], allow_code)
    folder, runtime = check_picture_folder(out, [source, *stored.inputs]), stored.runtime()
    model = stored.image_model(networks)
    codec = LatentCodec(model, runtime)
    return encode_pictures(codec, require_shape(stored.open_whole(source, split), model.vae), folder, runtime)
