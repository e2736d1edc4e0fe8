"""Sort the Parquet files of a Hugging Face data set into splits, by their names."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from trainkeel.errors import UserError
from trainkeel.vision.sources.listing import suffix

logger = logging.getLogger(__name__)

# The Hub names a shard train-00000-of-00003.parquet. Older uploads have a hash after the count.
NUMBERED = re.compile(r"(?P<split>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(-\w+)?\.parquet", re.IGNORECASE)
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
UNNAMED = "unnamed"  # The split of the files whose names do not give one.


def parquet_files(names: Iterable[str]) -> list[str]:
    """Return the Parquet files among relative names, sorted, without the label tables of image folders."""
    found = (name for name in names if suffix(name) == "parquet")
    return sorted(name for name in found if PurePosixPath(name).name.lower() != "metadata.parquet")


def choose_splits(folder: Path, names: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """Return the training shards and the test shards among a folder's files. The log names the other splits."""
    splits: dict[str, list[str]] = {}
    for name in names:
        splits.setdefault(_split(name), []).append(name)
    if len(splits) > 1 and ("train" not in splits or UNNAMED in splits):
        examples = ", ".join(shards[0] for shards in splits.values())
        raise UserError(f"{folder}: it is unclear which of {examples} are to be used; name a file or a pattern")
    train = splits.pop("train", None) or splits.popitem()[1]
    test = splits.pop("test", None) or splits.pop("validation", [])
    if len(subsets := sorted({_subset(name) for name in (*train, *test)})) > 1:
        raise UserError(f"{folder} holds several data sets; name one, such as {folder / subsets[-1]}, or a pattern")
    for shards in (train, test):
        _check_complete(folder, shards)
    for split, shards in splits.items():
        logger.info("%s: the split %s is not used (%d file(s), such as %s)", folder, split, len(shards), shards[0])
    return [folder / name for name in train], [folder / name for name in test]


def warn_of_mixed_splits(pattern: str, paths: Sequence[Path]) -> None:
    """Warn if a pattern such as data/*.parquet joins a test or validation split to another."""
    splits = {_split(path.name) for path in paths}
    if len(splits) > 1 and splits & {"test", "validation"}:
        logger.warning("%s joins the splits %s into one set", pattern, ", ".join(sorted(splits)))


def _split(name: str) -> str:
    """Return the split that a file's name gives, or else the name of a folder above it."""
    path = PurePosixPath(name.lower())
    numbered = NUMBERED.fullmatch(path.name)
    # The whole prefix of a numbered shard is its split, so that train_extra is not taken for train.
    own = SPLIT_WORDS.get(numbered["split"]) if numbered else _split_word(path.stem)
    above = (_split_word(part) for part in reversed(path.parent.parts))
    return own or next(filter(None, above), numbered["split"] if numbered else UNNAMED)


def _split_word(text: str) -> str | None:
    return next((SPLIT_WORDS[word] for word in re.split(r"[-._ \d]", text.lower()) if word in SPLIT_WORDS), None)


def _subset(name: str) -> str:
    """Return a file's folder without the folders of splits, so that a/train/0.parquet and a/test/0.parquet agree."""
    parts = PurePosixPath(name).parent.parts
    return "/".join(part for part in parts if part.lower().removeprefix("partial-") not in SPLIT_WORDS)


def _check_complete(folder: Path, names: Sequence[str]) -> None:
    """Refuse numbered shards of which one is missing, as after a broken download, or is there from two uploads."""
    numbered = {name: match for name in names if (match := NUMBERED.fullmatch(PurePosixPath(name).name))}
    if not numbered:
        return
    first = next(iter(numbered))
    count = int(numbered[first]["count"])
    seen: dict[int, str] = {}
    for name, match in numbered.items():
        other = seen.setdefault(int(match["number"]), name) if int(match["count"]) == count else first
        if other != name:
            raise UserError(f"{folder}: {other} and {name} are of two versions of a split; remove one or use a pattern")
    if len(seen) < count:
        raise UserError(
            f"{folder} holds only {len(seen)} of the {count} shards like {first};"
            " download the others, or name these with a pattern"
        )
