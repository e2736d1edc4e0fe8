"""The `decode` command, which turns latents back into pictures."""

from pathlib import Path
from typing import Any

from lsgm_utils.models.building import Networks
from lsgm_utils.models.tile_codec import LatentCodec
from lsgm_utils.stored import Stored
from trainkeel.commands import Weights
from trainkeel.config import Overrides
from trainkeel.io import PathLike
from trainkeel.scopes import restores_settings
from trainkeel.vision.commands import check_picture_folder, decode_pictures


@restores_settings
def decode(
    path: PathLike,
    out: PathLike,
    *,
    source: PathLike,
    overrides: Overrides = (),
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    allow_code: bool = False,
    networks: Networks = None,
) -> dict[str, Any]:
    """Write the pictures of some latents.

    Args:
        path: The run, checkpoint or export that made the latents.
        out: A new or an empty folder.
        source: A file that `encode` wrote, or a folder of them.
        overrides: Values for `run.device` or `run.precision`.
        checkpoint: "best" (the last, if the run ranks none), "last", or a step.
        weights: "ema" or "raw". "auto" takes the EMA weights where there are any.
        allow_code: Whether to import a `module:factory` that the model's config names.
        networks: Your own networks, as for `train` and `train_prior`, to load the weights into.

    Returns:
        The `path` that was written, and the number of pictures `n`.

    Raises:
        UserError: If the latents cannot be read or come from other weights, or `out` is not empty.
    """
    stored, source = Stored(path, checkpoint, weights, overrides, [], allow_code), Path(source).expanduser()
    folder, runtime = check_picture_folder(out, [source, *stored.inputs]), stored.runtime()
    codec = LatentCodec(stored.image_model(networks), runtime)
    return decode_pictures(codec, source, stored.intensity_range, folder, runtime)
