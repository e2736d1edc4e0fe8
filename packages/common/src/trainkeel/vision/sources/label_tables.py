"""Read labels from the metadata.csv or metadata.jsonl of a Hugging Face image folder."""

import csv
import io
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

from trainkeel.errors import UserError
from trainkeel.io.archives import reading
from trainkeel.io.json_text import parse_json

logger = logging.getLogger(__name__)

TABLE_FILES = ("metadata.csv", "metadata.jsonl")
FILE_COLUMN = "file_name"
LABEL_COLUMNS = ("label", "labels", "cls", "class", "class_id", "category")
SEPARATORS = ",;\t|"

Row = tuple[int, Mapping[str, Any]]  # The line's number, and its cells by column.


def read_label_table(where: str, text: str) -> list[tuple[str, str, Any]]:
    """Return each row's place (for messages), file name and label. A table without labels gives no rows."""
    rows = list(_json_rows(where, text) if where.lower().endswith(".jsonl") else _csv_rows(where, text))
    columns = {column for _, cells in rows for column in cells}
    column = next((name for name in LABEL_COLUMNS if name in columns), None)
    files = [FILE_COLUMN] if FILE_COLUMN in columns else sorted(filter(_names_files, columns))
    if column is None or not files:
        logger.warning("%s is not used: it has no rows with a %s and a label", where, FILE_COLUMN)
        return []
    if len(files) > 1:
        logger.warning("%s is not used: its rows name several images, in %s", where, ", ".join(files))
        return []
    found = []
    for line, cells in rows:
        name, label = cells.get(files[0]), cells.get(column)
        if not name or not isinstance(name, str):
            raise UserError(f"{where}, line {line}: {files[0]} must name an image, got {name!r:.40}")
        empty = label == "" or (isinstance(label, float) and math.isnan(label))
        found.append((f"{where}, line {line}", name, None if empty else label))
    if not all(isinstance(label, str | int | float | None) for _, _, label in found):
        logger.warning("%s is not used: its %s holds more than one class for an image", where, column)
        return []
    return found


def _names_files(column: str) -> bool:
    """Return whether `datasets` takes a column for the names of files, as it does file_name and image_file_name."""
    return column == FILE_COLUMN or column.endswith(f"_{FILE_COLUMN}")


def _json_rows(where: str, text: str) -> Iterator[Row]:
    for line, content in enumerate(text.split("\n"), 1):
        if content.strip():
            cells = parse_json(content, f"{where}, line {line}", fold_keys=True, one_line=True)
            if not isinstance(cells, dict):
                raise UserError(f'{where}, line {line}: expected {{"{FILE_COLUMN}": ..., "label": ...}}')
            yield line, cells


def _csv_rows(where: str, text: str) -> Iterator[Row]:
    """Yield the rows below the header, which is the first line with the column of file names and any separator."""
    lines = io.StringIO(text)
    for start, first in enumerate(lines, 1):
        for separator in SEPARATORS:
            header = [cell.strip().strip('"').lower().replace(" ", "_") for cell in first.split(separator)]
            if FILE_COLUMN in header or (len(header) > 1 and any(map(_names_files, header))):
                yield from _below_header(where, lines, start, header, separator)
                return


def _below_header(where: str, lines: io.StringIO, start: int, header: list[str], separator: str) -> list[Row]:
    if twice := [name for name in (*filter(_names_files, header), *LABEL_COLUMNS) if header.count(name) > 1]:
        raise UserError(f"{where}, line {start}: the column {twice[0]} is there twice")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    with reading(where, "a table"):
        rows = [(start + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise UserError(f"{where}, line {line} has {len(cells)} cells, but the header has {len(header)}")
    return [(line, dict(zip(header, cells, strict=False))) for line, cells in rows if any(cells)]
