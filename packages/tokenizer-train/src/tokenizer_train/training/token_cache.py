"""The tokens that a prior trains on: made once, kept in the run folder, and mapped into memory."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from tokenizer_train.config import PriorTrainConfig
from tokenizer_train.models.layout import TokenLayout
from tokenizer_train.npz import write_rows
from tokenizer_train.token_files import TokenFile, TokenSet
from trainkeel.files import clear_temporaries
from trainkeel.ranks import Ranks
from trainkeel.sealed import find_damage, write_sealed


def cached_rows(
    folder: Path | None, key: object, count: int, make: Callable[[], Iterator[np.ndarray]], ranks: Ranks
) -> np.ndarray | Path:
    """The rows that `make` gives, as a .npy file in `folder`, which is reused while it verifies and has this key."""
    if folder is None:
        return np.concatenate(list(make()))
    text = json.dumps(key)

    def usable() -> bool:
        clear_temporaries(folder.parent)
        return find_damage(folder) is None and (folder / "key.json").read_text() == text

    def fill(new: Path, rows: Iterator[np.ndarray]) -> None:
        (new / "key.json").write_text(text)
        with (new / "rows.npy").open("wb") as file:
            write_rows(file, count, rows)

    if not ranks.on_main(usable):
        ranks.stream_to_main(make(), lambda rows: write_sealed(folder, "token-cache", lambda new: fill(new, rows)))
    return folder / "rows.npy"


def file_tokens(
    config: PriorTrainConfig,
    layout: TokenLayout,
    num_classes: int,
    folder: Path | None = None,
    ranks: Ranks | None = None,
) -> tuple[TokenSet, TokenSet]:
    """The training and the held-out rows of `tokens.file` and `tokens.eval_file`."""

    def load(path: str, name: str) -> TokenSet:
        file, cache = TokenFile(path, layout.length), folder and folder / name
        rows = cached_rows(
            cache, file.fingerprint, file.count, lambda: file.checked_chunks(layout, num_classes), ranks or Ranks()
        )
        return TokenSet(Path(path).name, rows, layout.length)

    train = load(str(config.tokens.file), "train")
    if config.tokens.eval_file is not None:
        return train, load(config.tokens.eval_file, "validation")
    count, fraction = len(train), config.data.eval_fraction
    if fraction == 0 or count == 1:
        return train, TokenSet("train", train.source, layout.length)
    order, held = np.random.default_rng(0).permutation(count), min(max(round(fraction * count), 1), count - 1)
    name = f"{train.name} (held-out {100 * fraction:g}%)"
    return (
        TokenSet(train.name, train.source, layout.length, np.sort(order[held:])),
        TokenSet(name, train.source, layout.length, np.sort(order[:held])),
    )
