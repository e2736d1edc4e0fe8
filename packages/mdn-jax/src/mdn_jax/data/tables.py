"""Reads tables as people save them.

`csv` splits the text, and CleverCSV detects the delimiter where the header's names do not settle it. This module
leaves out the titles, comments and totals around the numbers.
"""

import csv
import io
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from statistics import mode

import numpy as np
from numpy.typing import NDArray

from mdn_jax.data.cells import Decimal, clean, decimal_marks, is_missing, is_number, read_number
from trainkeel.errors import UserError, suggestion
from trainkeel.io import NotText, PathLike, read_text

log = logging.getLogger(__name__)
DELIMITERS = "\t;,| "  # Where several fit equally well, the earlier one is taken.
LOOKAHEAD = 60  # The header must be among this many rows.
INDEX = re.compile(r"|unnamed: 0|index|idx|id|row|#|x|\.\.\.1|no\.?|nr\.?", re.IGNORECASE)
TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)
Cells = list[str]


@dataclass(frozen=True)
class Table:
    """The cells of a table as text. A column is converted to numbers only when it is asked for."""

    path: Path
    header: list[str]  # The names are empty if the file has no header.
    lines: list[int]  # Each row's line number in the file.
    columns: list[tuple[str, ...]]
    delimiter: str
    decimal: str  # The value of data.decimal: auto, point or comma.

    def find(self, name: str, key: str) -> int:
        """Return the column of this name, which the config `key` asks for. Case and spacing only break ties."""
        for normalise in (str, _fold):
            found = [j for j, title in enumerate(self.header) if normalise(title) == normalise(name)]
            if len(found) > 1:
                raise UserError(f"{self.path} has {len(found)} columns named {name}; rename all but one")
            if found:
                return found[0]
        raise UserError(f"{self.path} has no column {name} ({key}); {suggestion(name, filter(None, self.header))}")

    def has(self, name: str) -> bool:
        return _fold(name) in map(_fold, self.header)

    def title(self, j: int) -> str:
        return self.header[j] or f"number {j + 1}"

    def place(self, i: int, j: int) -> str:
        """Name a cell for a message."""
        return f"{self.path}, row {self.lines[i]}, column {self.title(j)}"

    def is_index(self, j: int) -> bool:
        """Say whether column j only labels the rows, as pandas and R write it."""
        if j > 0 or not any(self.header) or not INDEX.fullmatch(self.header[j]):
            return False
        cells = [clean(cell) for cell in self.columns[j]]
        if self.header[j].lower() == "x":  # R calls its index X, but so may a measurement be called.
            return len(cells) > 2 and cells == [str(i + 1) for i in range(len(cells))]
        return not self.header[j] or (len(set(cells)) == len(cells) and not any(re.search("[.,]", c) for c in cells))

    def is_text(self, j: int) -> bool:
        return not any(map(is_number, self.columns[j]))

    def numbers(self, indices: Sequence[int]) -> NDArray[np.float64]:
        """Return these columns as [rows, len(indices)], with NaN where a cell is empty or marked as missing."""
        return np.stack([self._column(j) for j in indices], -1)

    def _column(self, j: int) -> NDArray[np.float64]:
        cells = self.columns[j]
        if self._mark == "." and "_" not in "".join(cells):  # Like Python, NumPy would read 2021_03 as 202103.
            with suppress(ValueError):
                return np.array(cells, np.float64)
        values = np.empty(len(cells))
        for i, cell in enumerate(cells):
            try:
                values[i] = read_number(cell, self._mark)
            except ValueError as error:
                raise UserError(f"{self.place(i, j)}: {error}") from None
        return values

    @cached_property
    def _mark(self) -> Decimal | None:
        """The decimal mark, if the user or the cells settle it."""
        if self.decimal != "auto":
            return "." if self.decimal == "point" else ","
        marks = decimal_marks(chain(*self.columns))
        if not marks and self.delimiter == "," and not any("," in cell for cell in chain(*self.columns)):
            return "."
        return marks.pop() if len(marks) == 1 else None


def read_table(path: PathLike, expected: Sequence[str] = (), decimal: str = "auto") -> Table:
    """Read a delimited text file. `expected` are names that its header should hold, which help to find it."""
    path = Path(path)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip", ".h5", ".pkl", ".npy"):
        raise UserError(f"{path}: {path.suffix} files are not read; save the table as CSV or NPZ")
    try:
        text = read_text(path).lstrip("\ufeff")
    except NotText:
        text = None
    if text is None or "\0" in text:
        raise UserError(f"{path} is not a text table; save it as CSV or NPZ")
    delimiter, start, has_header = _locate_table(text, expected)
    try:
        rows = dict(islice(_split(text, delimiter), start, None))
    except csv.Error as error:
        raise UserError(f"{path} is not a CSV table: {error}") from error
    if '"' in text and any("\n" in cell for cell in chain(*rows.values())):
        _check_quotes(path, text, delimiter)
    header = _names(rows.pop(min(rows))) if has_header else []
    rows = _data_rows(path, header, rows)
    if start:
        log.info("%s: skipped %d line(s) above the table", path, start)
    header = _complete_header(path, header, rows, delimiter)
    columns = zip(*((cells + [""] * len(header))[: len(header)] for cells in rows.values()), strict=True)
    kept = [(name, cells) for name, cells in zip(header, columns, strict=True) if name or any(map(str.strip, cells))]
    return Table(path, [name for name, _ in kept], list(rows), [cells for _, cells in kept], delimiter, decimal)


def _data_rows(path: Path, header: Cells, rows: dict[int, Cells]) -> dict[int, Cells]:
    """Return the rows, by line number, without repeated headers, comments and a last row of totals."""
    if header:
        rows = {line: cells for line, cells in rows.items() if cells[0].strip() != header[0] or _names(cells) != header}
    if comments := {line for line, cells in rows.items() if _is_comment(cells)}:
        log.info("%s: skipped %d comment line(s), the first being row %d", path, len(comments), min(comments))
        rows = {line: cells for line, cells in rows.items() if line not in comments}
    if not rows:
        raise UserError(f"{path} holds no rows of numbers")
    if len(rows) > 1 and TOTAL.fullmatch(clean(rows[max(rows)][0])):
        log.warning("%s: left out row %d, which looks like a total", path, rows.popitem()[0])
    return rows


def _complete_header(path: Path, header: Cells, rows: dict[int, Cells], delimiter: str) -> Cells:
    """Return a name for every column, which may be empty. A row of another length is refused."""
    usual = mode(map(len, rows.values()))
    if header and usual == len(header) + 1 and all(cells[-1].strip() for cells in rows.values()):
        problem = f"{path}, row {min(rows)}: {usual} cells under {len(header)} names"
        if not all(clean(cells[0]).isdecimal() or not is_number(cells[0]) for cells in rows.values()):
            raise UserError(problem)
        if delimiter == "," and not any("." in cell for cell in chain(*rows.values())):
            raise UserError(f"{problem}; is a comma a decimal?")
        header = ["", *header]  # R's write.table gives its row names no title.
    header = header or [""] * usual
    for line, cells in rows.items():
        if len(cells) != len(header) and (_width(cells) > len(header) or len(cells) < _width(header)):
            raise UserError(f"{path}, row {line}: {len(cells)} cells, but the table has {len(header)} columns")
    return header


def _split(text: str, delimiter: str) -> Iterator[tuple[int, Cells]]:
    """Yield the line number and the cells of each row that is not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if delimiter == " " and cells[:1] == ["#"] and reader.line_num == 1:
            cells = cells[1:]
        if any(map(str.strip, cells)):
            yield reader.line_num, cells


def _check_quotes(path: Path, text: str, delimiter: str) -> None:
    """Refuse a stray quote. A cell may hold a line break, but one that never closes swallows the rows after it."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    start = 1
    try:
        for _ in reader:
            start = reader.line_num + 1
    except csv.Error:
        raise UserError(f"{path}, row {start}: a quote is not closed at the end of its cell") from None


def _locate_table(text: str, expected: Sequence[str]) -> tuple[str, int, bool]:
    """Return the delimiter, the index of the table's first row, and whether that row is a header."""
    samples: dict[str, list[Cells]] = {}
    for delimiter in DELIMITERS:
        with suppress(csv.Error):  # With the wrong delimiter, a row of a wide table is one cell that is too long.
            samples[delimiter] = [cells for _, cells in islice(_split(text, delimiter), LOOKAHEAD)]
    wanted = set(map(_fold, expected))
    headers = {(d, i): wanted & set(map(_fold, _names(cells))) for d in samples for i, cells in enumerate(samples[d])}
    if any(headers.values()):
        return *max(headers, key=lambda place: len(headers[place])), True
    delimiter = _detect_delimiter(text, samples)
    rows = samples.get(delimiter, [])
    first = next((i for i, cells in enumerate(rows) if _is_data(cells)), len(rows))
    has_header = 0 < first < len(rows) and _width(rows[first - 1]) >= _width(rows[first]) - 1
    # A row that is not split shows that there is one column, with decimal commas in it or a space in its name.
    telling = rows[first - 1 : first + 1] if has_header else filter(_is_data, rows)
    if delimiter in ", " and any(len(cells) == 1 for cells in telling) and is_number(delimiter.join(rows[first])):
        delimiter = "\t"
    return delimiter, first - has_header, has_header


def _detect_delimiter(text: str, samples: dict[str, list[Cells]]) -> str:
    """Let CleverCSV choose among the delimiters that split rows into numbers, or else into numbers and labels."""
    import clevercsv  # It takes a moment to import, and a header with known names does not need it.

    # Only the later half of each sample is used, since titles would mislead.
    later = [(d, cells) for d, rows in samples.items() for cells in rows[(len(rows) - 1) // 2 :] if _is_data(cells)]
    split = [(d, cells) for d, cells in later if len(cells) > 1 and not any(cell.endswith(",") for cell in cells)]
    fitting = [d for d, cells in split if all(map(is_number, cells))] or [d for d, _ in split] or ["\t"]
    sample = text[:20_000].splitlines()[:LOOKAHEAD]
    dialect = clevercsv.Detector().detect("\n".join(sample[len(sample) // 2 :]), delimiters=sorted(set(fitting)))
    return str(dialect.delimiter) if dialect and dialect.delimiter else fitting[0]


def _names(cells: Cells) -> Cells:
    """Return a row's cells as column names, without the # that numpy.savetxt puts before a header."""
    return [clean(cells[0]).removeprefix("# ").strip(), *map(clean, cells[1:])]


def _is_data(cells: Cells) -> bool:
    """Say whether a row holds numbers, and either one label or words in at most half of its cells."""
    words = [cell for cell in cells if not is_missing(cell) and not is_number(cell)]
    return any(map(is_number, cells)) and (len(words) <= 1 or 2 * len(words) <= len(cells))


def _is_comment(cells: Cells) -> bool:
    """Say whether a row is a comment. Not every # starts one: spreadsheets write #N/A, and people write #1."""
    if not cells[0].startswith("#") or is_missing(cells[0]) or _is_data(cells):
        return False
    return len(cells) == 1 or not cells[0][1:].isdecimal()


def _width(cells: Cells) -> int:
    """Count the cells up to the last one that is not blank."""
    return max((j + 1 for j, cell in enumerate(cells) if cell.strip()), default=0)


def _fold(name: str) -> str:
    return re.sub(r"[\s_]+", "_", name.strip()).casefold()
