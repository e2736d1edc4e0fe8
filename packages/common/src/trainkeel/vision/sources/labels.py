"""Find the images' class labels in given values, dataset.json, metadata tables, folder names or Kaggle's files."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from trainkeel.errors import UserError, suggestion
from trainkeel.io.json_text import parse_json
from trainkeel.io.typos import warn_of_lookalikes
from trainkeel.vision.formats.limits import MAX_CLASSES
from trainkeel.vision.sources.label_tables import TABLE_FILES, read_label_table
from trainkeel.vision.sources.listing import portable
from trainkeel.vision.sources.store import Labels

logger = logging.getLogger(__name__)

MANIFEST = "dataset.json"
SOLUTION, SYNSETS = "LOC_val_solution.csv", "LOC_synset_mapping.txt"  # The labels of Kaggle's ImageNet.
LABEL_FILES = (MANIFEST, SOLUTION, SYNSETS)
SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "eval", "test", "testing"}

# A finder takes a file's name and how many parent folders to search too. It returns the path and the text, or None.
Finder = Callable[[str, int], tuple[str, str] | None]


def labels_from_values(values: Sequence[Any], where: str, classes: Sequence[Any] | None = None) -> Labels | None:
    """Turn one value per image into labels, or into None if all values are -1.

    Whole numbers are class ids, which are named by `classes` or else by themselves. Names are numbered in sorted order.
    """
    if wrong := [value for value in values if not isinstance(value, str | bytes | int | float)]:
        raise UserError(f"{where}: the label {wrong[0]!r:.40} is neither a class number nor a class name")
    texts = {value: _text(value) for value in set(values)}
    _check_garbled(texts, where)
    if "" in texts.values():
        raise UserError(f"{where}: a label is empty")
    numbers = {value: re.fullmatch(r"([-+]?\d{1,18})(?:\.0*)?", text) for value, text in texts.items()}
    if wrong := [value for value in texts if isinstance(value, float) and not numbers[value]]:
        raise UserError(f"{where}: the label {wrong[0]} is not a whole number")
    if all(numbers.values()):
        ids = {value: int(match[1]) for value, match in numbers.items() if match}
        low, high = min(ids.values()), max(ids.values())
        if low == high == -1:  # This is how unlabelled images are commonly marked.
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
    """Return the same labels as ids of `classes`, matched by name. Without classes there are no labels."""
    if labels is None or not len(classes):
        return None
    if labels.classes == tuple(classes):  # Two classes may share a name, as ImageNet's two cranes do.
        return labels
    places = {name: place for place, name in enumerate(classes)}
    ids = np.array([places.get(name, -1) for name in labels.classes], np.int64)[labels.ids]
    if (ids < 0).any():
        name = labels.classes[labels.ids[ids.argmin()]]
        raise UserError(f"{source}: the class {name!r} is not a training class; {suggestion(name, classes)}")
    return Labels(ids, tuple(classes))


def label_tables(names: Iterable[str]) -> list[str]:
    """Return the metadata.csv and metadata.jsonl files among a source's relative names, at any depth."""
    return sorted(name for name in names if name.rpartition("/")[2].lower() in TABLE_FILES)


def labels_for_files(names: Sequence[str], source: str, find: Finder, tables: Sequence[str] = ()) -> Labels | None:
    """Return labels from dataset.json, else from the `tables`, else from top folders, else from Kaggle's files."""
    if manifest := find(MANIFEST, 0):
        if tables:
            logger.warning("%s/%s is not used: %s comes first", source, tables[0], MANIFEST)
        return _from_manifest(names, *manifest)
    if rows := [row for table in tables for row in _table_rows(table, find)]:
        _refuse_splits(*_without_wrappers(names, source))
        shown = tables if len(tables) <= 3 else [*tables[:3], "..."]
        logger.info("%s: the labels are those of %s", source, ", ".join(shown))
        where = tables[0] if len(tables) == 1 else "**/metadata.*"
        return _from_rows(names, f"{source}/{where}", rows)
    if any("/" in name for name in names):
        return labels_from_folders(names, source)
    if solution := find(SOLUTION, 4):  # Kaggle's images are in ILSVRC/Data/CLS-LOC/val.
        return _from_kaggle(names, *solution, find(SYNSETS, 4))
    return None


def labels_from_folders(names: Sequence[str], source: str) -> Labels | None:
    """Take each image's top folder for its class. Return None if any image lies outside the folders."""
    paths, inner = _without_wrappers(names, source)
    if inner != source:
        logger.info("the class folders are those in %s", inner)
    source = inner
    if loose := [path for path in paths if "/" not in path]:
        if len(loose) < len(paths):
            logger.warning(
                "%s: no labels are used, since %d image(s) such as %s lie outside the class folders",
                *(source, len(loose), loose[0]),
            )
        return None
    _refuse_splits(paths, source)
    tops = [path.partition("/")[0] for path in paths]
    places = {name: place for place, name in enumerate(sorted(set(tops)))}
    return Labels(np.array([places[top] for top in tops], np.int64), tuple(places))


def _without_wrappers(names: Sequence[str], source: str) -> tuple[list[str], str]:
    """Strip leading folders that only wrap further folders. Return the shortened names and their new root."""
    paths = [portable(name) for name in names]
    while len({path.partition("/")[0] for path in paths}) == 1 and all(path.count("/") > 1 for path in paths):
        source += "/" + paths[0].partition("/")[0]
        paths = [path.partition("/")[2] for path in paths]
    return paths, source


def _refuse_splits(paths: Sequence[str], source: str) -> None:
    """Refuse top folders such as train and val, which would be taken for classes."""
    tops = sorted({path.partition("/")[0] for path in paths})
    if len(tops) > 1 and all(name.lower() in SPLIT_NAMES for name in tops):
        train = next((name for name in tops if name.lower().startswith("train")), tops[0])
        raise UserError(
            f"{source}: the folders {', '.join(tops)} are splits, not classes;"
            f" name one, as in data.source={source}/{train}, and another as data.eval_source"
        )


def _check_garbled(texts: dict[Any, str], where: str) -> None:
    """Warn of labels in bytes that are not UTF-8, and refuse them if decoding makes two of them equal."""
    garbled = sorted(value for value, text in texts.items() if isinstance(value, bytes) and "\ufffd" in text)
    if len({texts[value] for value in garbled}) < len(garbled):
        raise UserError(f"{where}: labels such as {garbled[0]!r} are not UTF-8 and cannot be told apart; save text")
    if garbled:
        logger.warning("%s: the label %r is not UTF-8, and is read as %s", where, garbled[0], texts[garbled[0]])


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return portable(str(int(value) if isinstance(value, bool) else value)).replace("\0", "").strip()


def _from_manifest(names: Sequence[str], where: str, text: str) -> Labels | None:
    """Read the labels in the `text` of a dataset.json."""
    content = parse_json(text, where)
    fields = {key.strip().lower(): value for key, value in content.items()} if isinstance(content, dict) else {}
    rows = fields.get("labels")
    if content is None or ("labels" in fields and rows is None):
        return None
    if isinstance(rows, dict):
        rows = [list(row) for row in rows.items()]
    if not isinstance(rows, list):
        raise UserError(f'{where}: expected {{"labels": [[name, class], ...]}} or {{"labels": null}}')
    for number, row in enumerate(rows, 1):
        if not (isinstance(row, list) and len(row) == 2 and isinstance(row[0], str)):
            raise UserError(f"{where}, label {number}: expected [name, class], got {row!r:.60}")
    listed = [(f"{where}, label {number}", _plain_name(row[0]), row[1]) for number, row in enumerate(rows, 1)]
    return _from_rows(names, where, listed)


def _table_rows(table: str, find: Finder) -> list[tuple[str, str, Any]]:
    """Return a table's rows with names relative to the source, or none if no row has a label."""
    found = find(table, 0)
    rows = read_label_table(*found) if found else []
    if found and rows and all(label is None for _, _, label in rows):
        logger.warning("%s is not used: all its labels are empty", found[0])
        return []
    folder = portable(table[: table.rfind("/") + 1])
    return [(place, folder + _plain_name(name), label) for place, name, label in rows]


def _plain_name(name: str) -> str:
    return portable(name).strip().replace("\\", "/").removeprefix("./")


def _from_rows(names: Sequence[str], where: str, rows: Iterable[tuple[str, str, Any]]) -> Labels | None:
    """Give each image the label of its row. A row is its place (for messages), a file's name and a label."""
    listed: dict[str, Any] = {}
    for place, name, label in rows:
        if listed.setdefault(name, label) != label:
            raise UserError(f"{place}: {name} has two classes, {listed[name]} and {label}")
    any_case = {name.lower(): value for name, value in listed.items()}
    values = [listed.get(name, any_case.get(name.lower())) for name in map(portable, names)]
    if None in values:
        raise UserError(f"{where} has no label for {names[values.index(None)]} ({values.count(None)} such images)")
    if absent := sorted(any_case.keys() - {portable(name).lower() for name in names}):
        logger.warning("%s labels %d image(s) that are not there, such as %s", where, len(absent), absent[0])
    return labels_from_values(values, where)


def _from_kaggle(names: Sequence[str], where: str, text: str, mapping: tuple[str, str] | None) -> Labels | None:
    """Read the labels in the `text` of Kaggle's solution file. `mapping` is the path and text of its class list."""
    # Words are recognised by what they are, not by their column, so no separator, quoting or header matters.
    stems = [PurePosixPath(name).stem.lower() for name in names]
    wanted = set(stems)
    synset_of = {}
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
