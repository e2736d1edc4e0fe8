"""The `reconstruct` command, which passes images through a tokenizer."""

from typing import Any

from tokenizer_train.data.images import check_shape, fit_to_model
from tokenizer_train.data.loader import Loader
from tokenizer_train.evaluation.images import reconstruct_batches
from tokenizer_train.models.tile_codec import TokenCodec
from tokenizer_train.stored import Stored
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
) -> dict[str, Any]:
    """Encode and decode images with a trained tokenizer.

    Args:
        path: A run, a checkpoint or an export.
        out: A .png that shows each image above its reconstruction, or an .npz with `arr_0` and the images' `names`.
            With `full_size`, a new or an empty folder.
        source: The images, as a path or in memory. By default, they are the model's own data.
        split: "train", "validation", "test" or "all". The default is "all" with a `source`, and otherwise "test".
        n: The most images to take, evenly spread. The default is 32 for a picture, and otherwise all.
        full_size: Whether to keep each picture's own size, by running the model over tiles of it.
        overrides: Values for `data.` keys, `run.device`, `run.precision` or `eval.batch_size`.
        checkpoint: "best" (the last, if the run ranks none), "last", or a step.
        weights: "ema" or "raw". "auto" takes the EMA weights where there are any.
        allow_code: Whether to import a `module:factory` that the model's config names.

    Returns:
        The number of images `n` and their `psnr`, among other details. Without `out`, the reconstructions are
        returned as `images`.

    Raises:
        UserError: If the model or the images cannot be read, or `out` would replace an input.
    """
    stored = Stored(path, checkpoint, weights, overrides, ["data."], allow_code)
    if full_size:
        folder, runtime = check_picture_folder(out, [source, *stored.inputs]), stored.runtime()
        codec = TokenCodec(stored.unlabelled_tokenizer(), runtime)
        return reconstruct_pictures(codec, check_shape(stored.open_whole(source, split), stored), n, folder, runtime)
    out = check_reconstruct_request(out, n, [source, *stored.inputs])
    images = fit_to_model(stored.open_split(source, split, default="test"), stored, "tokenizer")
    runtime = stored.runtime()
    tokenizer = stored.tokenizer().to(runtime.device)
    loader = Loader.of(stored.config, runtime, images)
    return write_reconstructions(images, n, out, runtime, lambda chosen: reconstruct_batches(tokenizer, chosen, loader))
