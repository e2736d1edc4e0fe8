"""The `tokenize` command, which writes the tokens of some images to a file."""

from typing import Any

from tokenizer_train.data.encoding import CROPS, encode_rows
from tokenizer_train.data.images import fit_to_model
from tokenizer_train.data.loader import Loader
from tokenizer_train.data.token_files import write_tokens
from tokenizer_train.stored import Stored
from trainkeel.commands import Weights
from trainkeel.config import Overrides
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output
from trainkeel.scopes import restores_settings
from trainkeel.torch import fingerprint
from trainkeel.vision.sources import without_built_in


@restores_settings
def tokenize(
    path: PathLike,
    out: PathLike,
    *,
    source: object | None = None,
    split: str | None = None,
    crops: str = "center",
    overrides: Overrides = (),
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    allow_code: bool = False,
) -> dict[str, Any]:
    """Write a token file, which `train_prior` can take as `tokens.source`.

    Args:
        path: A run, a checkpoint or an export.
        out: The .npz file to write.
        source: The images, as a path or in memory. By default, they are the model's own data.
        split: "train", "validation", "test" or "all". The default is "all" with a `source`, and otherwise "train".
        crops: "center", "flip" (the centre and its mirror image), "ten", or "random" (one crop, as `data.crop` and
            `data.flip` say).
        overrides: Values for `data.` keys, `run.device`, `run.precision` or `eval.batch_size`.
        checkpoint: "best" (the last, if the run ranks none), "last", or a step.
        weights: "ema" or "raw". "auto" takes the EMA weights where there are any.
        allow_code: Whether to import a `module:factory` that the model's config names.

    Returns:
        The file's `path`, the name of the `data`, the number of images `n`, the number of `crops` of each, and the
        `length` of a crop in tokens.

    Raises:
        UserError: If the model or the images cannot be read, or `out` would replace an input.
    """
    stored = Stored(path, checkpoint, weights, overrides, ["data."], allow_code)
    out = check_output(out, ".npz", inputs=without_built_in([source, *stored.inputs]))
    is_other_source = source is not None or "data.source" in stored.changed
    is_training_split = split == "train" if split else not is_other_source
    if crops == "random" and not (stored.config.data.has_random_crops and is_training_split):
        raise UserError(
            "--crops random is a training augmentation; it needs data.crop=random or native, and --split train"
        )
    images = fit_to_model(stored.open_split(source, split, default="train"), stored, "tokenizer")
    runtime = stored.runtime()
    tokenizer = stored.tokenizer().to(runtime.device)
    layout, digest = tokenizer.layout, fingerprint(tokenizer)
    rows = encode_rows(tokenizer, images, crops, Loader.of(stored.config, runtime, images))
    runtime.stream_to_main(rows, lambda rows: write_tokens(out, len(images), rows, layout, images.classes, digest))
    return {"path": out, "data": images.name, "n": len(images), "crops": CROPS[crops], "length": layout.length}
