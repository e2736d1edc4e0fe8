"""The `decode` command, which turns tokens back into pictures."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tokenizer_train.data.token_files import TokenFile
from tokenizer_train.models.tile_codec import TokenCodec
from tokenizer_train.stored import Stored
from trainkeel.commands import Weights
from trainkeel.config import Overrides
from trainkeel.errors import UserError
from trainkeel.io import PathLike, open_npz
from trainkeel.scopes import restores_settings
from trainkeel.torch import fingerprint
from trainkeel.vision.commands import (
    check_image_file,
    check_picture_folder,
    decode_pictures,
    finite_images,
    write_images,
)

GRID_COLUMNS = 8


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
) -> dict[str, Any]:
    """Write the pictures of some tokens.

    Args:
        path: The run, checkpoint or export that made the tokens.
        out: A new or an empty folder for the files of `encode`. For a token file, a .png grid or an .npz.
        source: A file that `encode` wrote, a folder of them, or a token file from `tokenize`.
        overrides: Values for `run.device`, `run.precision` or `eval.batch_size`.
        checkpoint: "best" (the last, if the run ranks none), "last", or a step.
        weights: "ema" or "raw". "auto" takes the EMA weights where there are any.
        allow_code: Whether to import a `module:factory` that the model's config names.

    Returns:
        The `path` that was written, and the number of pictures `n`.

    Raises:
        UserError: If the tokens cannot be read or come from other weights, or `out` would replace something.
    """
    stored, source = Stored(path, checkpoint, weights, overrides, [], allow_code), Path(source).expanduser()
    if not source.is_dir():
        with open_npz(source) as npz:
            is_token_file = "data" in npz
        if is_token_file:
            return _decode_token_file(stored, source, out)
    folder, runtime = check_picture_folder(out, [source, *stored.inputs]), stored.runtime()
    return decode_pictures(
        TokenCodec(stored.unlabelled_tokenizer(), runtime), source, stored.intensity_range, folder, runtime
    )


def _decode_token_file(stored: Stored, source: Path, out: PathLike) -> dict[str, Any]:
    """Write one image for each crop of each row. Only the first rank works."""
    runtime, tokenizer = stored.runtime(), stored.tokenizer()
    layout, file = tokenizer.layout, TokenFile(source, tokenizer.layout.length)
    if file.about and file.about["tokenizer"] != fingerprint(tokenizer):
        raise UserError(f"{source} was made with other weights; name the same model, --checkpoint and --weights")
    reads_labels = tokenizer.config.condition == "label"
    classes = tokenizer.num_classes if reads_labels else np.iinfo(np.int32).max
    count = sum(chunk[:, :-1].size for chunk in file.checked_chunks(layout, classes)) // layout.length
    target = check_image_file(out, count, tokenizer.shape, [source, *stored.inputs])
    assert target is not None
    tokenizer.to(runtime.device)

    def images() -> Iterator[np.ndarray]:
        for chunk in file.chunks():
            rows = torch.from_numpy(chunk.astype(np.int64)).to(runtime.device)
            tokens = rows[:, :-1].reshape(-1, layout.length)
            labels = rows[:, -1].repeat_interleave(len(tokens) // len(rows))
            for batch in zip(*(x.split(stored.config.eval.batch_size) for x in (tokens, labels)), strict=True):
                with runtime.autocast():
                    decoded = tokenizer.decode(*batch)
                yield decoded.float().cpu().numpy()

    runtime.on_main(
        lambda: write_images(target, finite_images(images(), "images"), count, GRID_COLUMNS, stored.intensity_range)
    )
    return {"n": count, "path": target}
