"""Opening token files for a prior: checking them, caching their rows uncompressed, and holding some out."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from tokenizer_train.config import TokensConfig
from tokenizer_train.data.token_files import TokenFile, TokenSet
from tokenizer_train.models.prior import Prior
from tokenizer_train.models.tokenizer import Tokenizer
from trainkeel.checkpoints import cached_rows
from trainkeel.errors import UserError
from trainkeel.ranks import Ranks
from trainkeel.torch import fingerprint


def open_token_files(
    tokens: TokensConfig, tokenizer: Tokenizer, classes: Sequence[str] | None = None
) -> list[TokenFile]:
    """Open the training file and any held-out file, and check that they fit the tokenizer and the classes."""
    if tokens.source is None and tokens.eval_source is not None:
        raise UserError("tokens.eval_source is set without tokens.source")
    paths = [path for path in (tokens.source, tokens.eval_source) if path is not None]
    files = [TokenFile(path, tokenizer.layout.length) for path in paths]
    for file in files:
        if not file.about:  # The original project's files do not say what made them.
            continue
        if file.about["tokenizer"] != fingerprint(tokenizer):
            raise UserError(f"{file.path} was made by other weights than this tokenizer's")
        classes = file.about["classes"] if classes is None else classes
        if file.about["classes"] != list(classes):
            raise UserError(f"{file.path} has other classes than the tokens that the prior trains on")
    return files


def file_tokens(
    files: Sequence[TokenFile],
    fraction: float,
    prior: Prior,
    folder: Path | None = None,
    ranks: Ranks | None = None,
) -> tuple[TokenSet, TokenSet]:
    """Return the training rows and the held-out rows. Given one file, hold out `fraction` of its rows."""
    layout = prior.layout

    def load(file: TokenFile, name: str) -> TokenSet:
        make = partial(file.checked_chunks, layout, prior.num_classes)
        rows = cached_rows(folder and folder / name, file.fingerprint, file.count, make, ranks or Ranks())
        return TokenSet(Path(file.path).name, rows, layout.length)

    train, count = load(files[0], "train"), files[0].count
    if len(files) > 1:
        return train, load(files[1], "validation")
    if fraction == 0 or count == 1:
        return train, TokenSet("train", train.source, layout.length)
    order = np.random.default_rng(0).permutation(count)
    held = min(max(round(fraction * count), 1), count - 1)  # Each side gets at least one row.
    name = f"{train.name} (held-out {100 * fraction:g}%)"
    return (
        TokenSet(train.name, train.source, layout.length, np.sort(order[held:])),
        TokenSet(name, train.source, layout.length, np.sort(order[:held])),
    )
