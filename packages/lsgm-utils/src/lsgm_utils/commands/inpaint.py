"""The `inpaint` command, which fills the masked part of pictures."""

from functools import partial
from typing import Any

from lsgm_utils.models.building import Networks
from lsgm_utils.models.completion import complete_images
from lsgm_utils.stored import Stored, require_shape
from trainkeel.commands import Weights
from trainkeel.config import Overrides
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.scopes import restores_settings
from trainkeel.vision.commands import Inpainting, inpaint_images


@restores_settings
def inpaint(
    path: PathLike,
    out: PathLike | None = None,
    *,
    mask: object,
    source: object | None = None,
    split: str | None = None,
    n: int | None = None,
    completions: int = 4,
    full_size: bool = False,
    seed: int = 0,
    overrides: Overrides = (),
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    allow_code: bool = False,
    networks: Networks = None,
) -> dict[str, Any]:
    """Fill the masked part of pictures in several ways, and keep their other pixels.

    Args:
        path: A run, a checkpoint or an export that holds a prior.
        out: A .png with a row for each picture, or an .npz with `arr_0` and the pictures' `names`. With `full_size`, a
            new or an empty folder.
        mask: What to fill: "top", "bottom", "left" or "right", or one mask or one for each picture, as a path or an
            array. Bright or true pixels are filled.
        source: The pictures, as a path or in memory. By default, they are the model's own data.
        split: "train", "validation", "test" or "all". The default is "all" with a `source`, and otherwise "test".
        n: The most pictures to take, evenly spread. The default is 16 for a .png, and otherwise all.
        completions: The number of completions of each picture, K.
        full_size: Whether to keep each picture's own size, by filling one tile after another.
        seed: The random seed. The completions also depend on `eval.batch_size`.
        overrides: Values for `data.` keys, `run.device`, `run.precision` or `eval.batch_size`.
        checkpoint: "best" (the last, if the run ranks none), "last", or a step.
        weights: "ema" or "raw". "auto" takes the EMA weights where there are any.
        allow_code: Whether to import a `module:factory` that the model's config names.
        networks: Your own networks, as for `train` and `train_prior`, to load the weights into.

    Returns:
        `n`, `completions`, `seed` and the `path`. Without `out`, the completions are `images` [n, K, H, W, C].

    Raises:
        UserError: If the model cannot fill holes, a mask does not fit its picture, or `out` would replace an input.
    """
    stored = Stored(path, checkpoint, weights, overrides, ["data."], allow_code)
    runtime = stored.runtime()
    model = stored.image_model(networks).to(runtime.device)
    vae, prior = model.vae, model.prior
    if vae is None or prior is None:
        raise UserError(f"{path} holds a VAE but no prior; make one with train-prior --from {path}")
    stored.require_null_class(prior.embedding is not None)
    request = Inpainting(
        out=out, mask=mask, source=source, split=split, n=n, completions=completions, full_size=full_size, seed=seed
    )
    complete = partial(complete_images, vae, prior)
    return inpaint_images(stored, runtime, request, complete, partial(require_shape, vae=vae))
