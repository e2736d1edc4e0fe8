"""Class labels: from values, dataset.json, folder names or Kaggle's ImageNet files."""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from trainkeel.errors import UserError, suggestion
from trainkeel.json_text import parse_json
from trainkeel.lookalikes import warn_of_lookalikes
from trainkeel.vision.config import MAX_CLASSES
from trainkeel.vision.listing import portable
from trainkeel.vision.store import Labels

logger = logging.getLogger(__name__)

LABEL_FILES = MANIFEST, SOLUTION, SYNSETS = "dataset.json", "LOC_val_solution.csv", "LOC_synset_mapping.txt"
SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "eval", "test", "testing"}

# Given a file's name and how many parent folders to search too: where it was found and its text, or None.
Finder = Callable[[str, int], tuple[str, str] | None]


def labels_from_values(values: Sequence[Any], where: str, classes: Sequence[Any] | None = None) -> Labels | None:
    """Whole numbers are class ids, named by `classes` or else by themselves. Names are numbered in sorted order."""
    if wrong := [value for value in values if not isinstance(value, str | bytes | int | float)]:
        raise UserError(f"{where}: the label {wrong[0]!r:.40} is neither a class number nor a class name")
    texts = {value: _text(value) for value in set(values)}
    if "" in texts.values():
        raise UserError(f"{where}: a label is empty")
    numbers = {value: re.fullmatch(r"([-+]?\d{1,18})(?:\.0*)?", text) for value, text in texts.items()}
    if wrong := [value for value in texts if isinstance(value, float) and not numbers[value]]:
        raise UserError(f"{where}: the label {wrong[0]} is not a whole number")
    if all(numbers.values()):
        ids = {value: int(match[1]) for value, match in numbers.items() if match}
        low, high = min(ids.values()), max(ids.values())
        if low == high == -1:
            return None
        limit = MAX_CLASSES if classes is None else len(classes)
        if low < 0 or high >= limit:
            raise UserError(f"{where}: the label {low if low < 0 else high} is not between 0 and {limit - 1}")
        names = [_text(name) for name in (range(high + 1) if classes is None else classes)]
    else:
        names = sorted(set(texts.values()))
        warn_of_lookalikes(names, where, "classes")
        places = {name: place for place, name in enumerate(names)}
        ids = {value: places[text] for value, text in texts.items()}
    return Labels(np.array([ids[value] for value in values], np.int64), tuple(names))


def relabel(labels: Labels | None, classes: Sequence[str], source: str) -> Labels | None:
    """The same labels as ids of `classes`, matched by name. Without classes there are no labels."""
    if labels is None or not len(classes):
        return None
    places = {name: place for place, name in enumerate(classes)}
    ids = np.array([places.get(name, -1) for name in labels.classes], np.int64)[labels.ids]
    if (ids < 0).any():
        name = labels.classes[labels.ids[ids.argmin()]]
        raise UserError(f"{source}: the class {name!r} is not a training class; {suggestion(name, classes)}")
    return Labels(ids, tuple(classes))


def labels_for_files(names: Sequence[str], source: str, find: Finder) -> Labels | None:
    """Labels from dataset.json, else from top folders, else from Kaggle's files."""
    if manifest := find(MANIFEST, 0):
        return _from_manifest(names, *manifest)
    if any("/" in name for name in names):
        return labels_from_folders(names, source)
    if solution := find(SOLUTION, 4):  # Kaggle's images are in ILSVRC/Data/CLS-LOC/val.
        return _from_kaggle(names, *solution, find(SYNSETS, 4))
    return None


def labels_from_folders(names: Sequence[str], source: str) -> Labels | None:
    paths = [portable(name) for name in names]
    # A lone folder around further folders is a wrapper, not a class.
    while len({path.partition("/")[0] for path in paths}) == 1 and all(path.count("/") > 1 for path in paths):
        source, paths = f"{source}/{paths[0].partition('/')[0]}", [path.partition("/")[2] for path in paths]
        logger.info("the class folders are those in %s", source)
    if loose := [path for path in paths if "/" not in path]:
        if len(loose) < len(paths):
            logger.warning(
                "%s: no labels are used, since %d image(s) such as %s lie outside the class folders",
                *(source, len(loose), loose[0]),
            )
        return None
    tops = [path.partition("/")[0] for path in paths]
    classes = sorted(set(tops))
    if len(classes) > 1 and all(name.lower() in SPLIT_NAMES for name in classes):
        train = next((name for name in classes if name.lower().startswith("train")), classes[0])
        raise UserError(
            f"{source}: the folders {', '.join(classes)} are splits, not classes;"
            f" name one, as in data.source={source}/{train}, and another as data.eval_source"
        )
    places = {name: place for place, name in enumerate(classes)}
    return Labels(np.array([places[top] for top in tops], np.int64), tuple(classes))


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return portable(str(int(value) if isinstance(value, bool) else value)).replace("\0", "").strip()


def _from_manifest(names: Sequence[str], where: str, text: str) -> Labels | None:
    content = parse_json(text, where)
    fields = {key.strip().lower(): value for key, value in content.items()} if isinstance(content, dict) else {}
    if content is None or (rows := fields.get("labels", ...)) is None:
        return None
    if isinstance(rows, dict):
        rows = [list(row) for row in rows.items()]
    if not isinstance(rows, list):
        raise UserError(f'{where}: expected {{"labels": [[name, class], ...]}} or {{"labels": null}}')
    listed: dict[str, Any] = {}
    for number, row in enumerate(rows, 1):
        if not (isinstance(row, list) and len(row) == 2 and isinstance(row[0], str)):
            raise UserError(f"{where}, label {number}: expected [name, class], got {row!r:.60}")
        name = portable(row[0]).strip().replace("\\", "/").removeprefix("./")
        if listed.setdefault(name, row[1]) != row[1]:
            raise UserError(f"{where}, label {number}: {name} has two classes, {listed[name]} and {row[1]}")
    any_case = {name.lower(): value for name, value in listed.items()}
    values = [listed.get(name, any_case.get(name.lower())) for name in map(portable, names)]
    if None in values:
        raise UserError(f"{where} has no label for {names[values.index(None)]} ({values.count(None)} such images)")
    if absent := sorted(any_case.keys() - {portable(name).lower() for name in names}):
        logger.warning("%s labels %d image(s) that are not there, such as %s", where, len(absent), absent[0])
    return labels_from_values(values, where)


def _from_kaggle(names: Sequence[str], where: str, text: str, mapping: tuple[str, str] | None) -> Labels | None:
    # Words are recognised by what they are, not by their column, so no separator, quoting or header matters.
    stems = [PurePosixPath(name).stem.lower() for name in names]
    wanted, synset_of = set(stems), {}
    for line in text.lower().splitlines():
        stem = next((word for word in re.findall(r"[\w-]+", line) if word in wanted), None)
        if stem and (synset := re.search(r"\bn\d+\b", line)):
            synset_of[stem] = synset[0]
    if not synset_of:
        logger.warning("%s labels none of these images, so they have no labels", where)
        return None
    if missing := [name for name, stem in zip(names, stems, strict=True) if stem not in synset_of]:
        raise UserError(f"{where} has no label for {missing[0]} ({len(missing)} such images)")
    if mapping is None:
        raise UserError(f"{where} needs {SYNSETS} beside it, which lists the classes")
    classes = tuple(dict.fromkeys(re.findall(r"(?m)^\W*?(n\d+)\b", mapping[1].lower())))
    places = {name: place for place, name in enumerate(classes)}
    if unknown := sorted(set(synset_of.values()) - set(places)):
        raise UserError(f"{where} names the class {unknown[0]}, which {mapping[0]} does not list")
    return Labels(np.array([places[synset_of[stem]] for stem in stems], np.int64), classes)
