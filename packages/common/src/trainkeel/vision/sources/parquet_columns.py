"""Find the images and the labels among the columns of a Parquet shard."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainkeel.errors import UserError, import_extra
from trainkeel.io.json_text import parse_json
from trainkeel.vision.sources.label_tables import LABEL_COLUMNS

logger = logging.getLogger(__name__)

IMAGE_COLUMNS = ("image", "img")
FINE_LABEL = "fine_label"  # CIFAR-100 has this beside coarse_label.


class Columns(NamedTuple):
    """The columns of a shard that are read. All shards of a source must agree on them."""

    image: str  # The path of the encoded bytes, such as image.bytes.
    label: str | None
    classes: tuple[str, ...] | None  # The names of the class numbers, if the schema has them.


def find_columns(schema: Any, path: Path) -> Columns:
    """Choose the columns of an Arrow schema, with the help of the features that `datasets` stores in it."""
    if twice := [name for name in schema.names if schema.names.count(name) > 1]:
        raise UserError(f"{path}: the column {twice[0]} is there twice")
    features = _features(schema, path)
    encoded = {field.name: leaf for field in schema if (leaf := _bytes_path(field))}
    images = [name for name in encoded if features.get(name, {}).get("_type") == "Image"] or list(encoded)
    if not images:
        raise UserError(f"{path} has no column of encoded images, only {', '.join(schema.names):.200}")
    image = images[0] if len(images) == 1 else _named(images, IMAGE_COLUMNS)
    if image is None:
        raise UserError(f"{path}: each of the columns {', '.join(images)} may hold the images; rename one to image")
    single = [field.name for field in schema if not field.type.num_fields and field.name != image]
    classed = [name for name in single if features.get(name, {}).get("_type") == "ClassLabel"]
    label = _named(single, (*LABEL_COLUMNS, FINE_LABEL)) or (classed[0] if len(classed) == 1 else None)
    names = features[label].get("names") if label and label in classed else None
    return Columns(encoded[image], label, tuple(map(str, names)) if names else None)


def log_unused_columns(schema: Any, columns: Columns, path: Path) -> None:
    """Name the columns that are not read. That is a warning if there are no labels and some of them look like it."""
    used = (columns.image, columns.image.removesuffix(".bytes"), columns.label)
    unused = [name for name in schema.names if name not in used]
    features = _features(schema, path)
    likely = [
        name for name in unused if name.lower() in LABEL_COLUMNS or features.get(name, {}).get("_type") == "ClassLabel"
    ]
    if likely and columns.label is None:
        logger.warning(
            "%s: no labels are used, since there is more than one class for an image in %s;"
            " keep one in a column named label",
            *(path, ", ".join(likely)),
        )
    if unused:
        logger.info("%s: the column(s) %s are not used", path, ", ".join(unused))


def _features(schema: Any, path: Path) -> dict[str, dict[str, Any]]:
    """Return the description that `datasets` has stored of each column. Other writers store none."""
    stored = (schema.metadata or {}).get(b"huggingface", b"{}")
    features = parse_json(stored.decode(), f"{path}, Hugging Face metadata").get("info", {}).get("features") or {}
    return {name: feature for name, feature in features.items() if isinstance(feature, dict)}


def _bytes_path(field: Any) -> str | None:
    """Return the path of a column's bytes, if it is binary or a struct of bytes and path as in `datasets`."""
    arrow = import_extra("pyarrow", "common", "parquet")
    binary = (arrow.binary(), arrow.large_binary(), arrow.binary_view())
    if arrow.types.is_struct(field.type) and any(part.name == "bytes" for part in field.type):
        return f"{field.name}.bytes"
    return field.name if field.type in binary else None


def _named(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    """Return the column that has the first of the `wanted` names, in any case."""
    return next((name for word in wanted for name in names if name.strip().lower() == word), None)
