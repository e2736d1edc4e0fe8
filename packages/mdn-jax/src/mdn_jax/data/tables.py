"""Tables as people save them. `csv` splits the text; this finds the delimiter, the header and the numbers."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdn_jax.data.cells import Decimal, Unreadable, clean, decimal_marks, is_missing, is_number, read_number
from trainkeel.errors import UserError, suggestion
from trainkeel.io import PathLike, read_text

log = logging.getLogger(__name__)
DELIMITERS = "\t;,| "
LOOKAHEAD = 60  # Rows among which the header must be.
INDEX = re.compile(r"|unnamed: 0|index|idx|id|row|#|x|\.\.\.1|no\.?|nr\.?", re.IGNORECASE)
TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)
Line = tuple[int, list[str]]  # Its number in the file, and its cells.


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]  # Empty texts if the file has none.
    lines: list[int]  # Of each row in the file.
    columns: list[tuple[str, ...]]
    delimiter: str
    decimal: Decimal | None

    def find(self, name: str, key: str) -> int:
        """The column of this name; case and spacing count only to tell two apart."""
        for same in (str, _fold):
            found = [j for j, title in enumerate(self.header) if same(title) == same(name)]
            if len(found) > 1:
                raise UserError(f"{self.path} has {len(found)} columns named {name}; rename all but one")
            if found:
                return found[0]
        raise UserError(f"{self.path} has no column {name} ({key}); {suggestion(name, filter(None, self.header))}")

    def has(self, name: str) -> bool:
        return _fold(name) in map(_fold, self.header)

    def title(self, j: int) -> str:
        return self.header[j] or f"number {j + 1}"

    def is_index(self, j: int) -> bool:
        """Whether column j only labels the rows, as pandas and R write it."""
        if j > 0 or not any(self.header) or not INDEX.fullmatch(self.header[j]):
            return False
        cells = [clean(cell) for cell in self.columns[j]]
        if self.header[j].lower() == "x":  # R's name for it, but also a likely measurement.
            return len(cells) > 2 and cells == [str(i + 1) for i in range(len(cells))]
        return not self.header[j] or (len(set(cells)) == len(cells) and not any(re.search("[.,]", c) for c in cells))

    def is_text(self, j: int) -> bool:
        return not any(map(is_number, self.columns[j]))

    def numbers(self, indices: Sequence[int]) -> NDArray[np.float64]:
        """[rows, len(indices)], with NaN where a cell is empty or says that it is missing."""
        return np.stack([self._column(j) for j in indices], -1)

    def _column(self, j: int) -> NDArray[Any]:
        cells = self.columns[j]
        if self._mark == "." and "_" not in "".join(cells):  # Like Python, NumPy would read 2021_03 as 202103.
            try:
                return np.array(cells, np.float64)
            except ValueError:
                pass
        values = np.empty(len(cells))
        for i, cell in enumerate(cells):
            try:
                values[i] = read_number(cell, self._mark)
            except Unreadable as error:
                raise UserError(f"{self.path}, row {self.lines[i]}, column {self.title(j)}: {error}") from None
        return values

    @cached_property
    def _mark(self) -> Decimal | None:
        """The decimal mark, if the user or the cells settle it."""
        if self.decimal:
            return self.decimal
        marks = {mark for column in self.columns for mark in decimal_marks(column)}
        if not marks and self.delimiter == "," and not any("," in cell for cells in self.columns for cell in cells):
            return "."
        return marks.pop() if len(marks) == 1 else None


def read_table(path: PathLike, expected: Sequence[str] = (), decimal: Decimal | None = None) -> Table:
    """Read a delimited text file. `expected` are names that its header should hold, which helps to find it."""
    path = Path(path)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip", ".h5", ".pkl", ".npy"):
        raise UserError(f"{path}: {path.suffix} files are not read; save the table as CSV or NPZ")
    text = read_text(path).lstrip("\ufeff")
    if "\0" in text:
        raise UserError(f"{path} is not a text table; save it as CSV or NPZ")
    try:
        _, delimiter, start, has_header = max(
            (_survey(text, mark, expected) for mark in DELIMITERS), key=lambda s: s[0]
        )
        rows = list(islice(_rows(text, delimiter), start, None))
        if '"' in text and any("\n" in cell for _, cells in rows for cell in cells):
            _check_quotes(path, text, delimiter)
    except csv.Error as error:
        raise UserError(f"{path} is not a CSV table: {error}") from error
    header = [clean(cell) for cell in rows.pop(0)[1]] if has_header else []
    if header:
        header[0] = header[0].removeprefix("# ").strip()  # As numpy.savetxt writes it.
        rows = [row for row in rows if row[1][0].strip() != header[0] or [clean(c) for c in row[1]] != header]
    comments = {line for line, cells in rows if cells[0].startswith("#") and not _is_row(cells)}
    if comments:
        log.info("%s: skipped %d comment line(s), the first being row %d", path, len(comments), min(comments))
        rows = [row for row in rows if row[0] not in comments]
    if len(rows) > 1 and TOTAL.fullmatch(clean(rows[-1][1][0])):
        log.warning("%s: left out row %d, which looks like a total", path, rows.pop()[0])
    if not rows:
        raise UserError(f"{path} holds no rows of numbers")
    if start:
        log.info("%s: skipped %d line%s above the table", path, start, "s" * (start > 1))
    return _assemble(path, header, rows, delimiter, decimal)


def _assemble(path: Path, header: list[str], rows: list[Line], delimiter: str, decimal: Decimal | None) -> Table:
    usual = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    if header and usual == len(header) + 1 and all(cells[-1].strip() for _, cells in rows):
        if not all(clean(cells[0]).isdecimal() or not is_number(cells[0]) for _, cells in rows):
            raise UserError(f"{path}, row {rows[0][0]}: {usual} cells under {len(header)} names")
        if delimiter == "," and not any("." in cell for _, cells in rows for cell in cells):
            raise UserError(f"{path}, row {rows[0][0]}: {usual} cells under {len(header)} names; is a comma a decimal?")
        header = ["", *header]  # R's write.table gives row names no title.
    header = header or [""] * usual
    for line, cells in rows:
        if len(cells) != len(header) and (any(map(str.strip, cells[len(header) :])) or len(cells) < _filled(header)):
            raise UserError(f"{path}, row {line}: {len(cells)} cells, but the table has {len(header)} columns")
    columns = zip(*((cells + [""] * len(header))[: len(header)] for _, cells in rows), strict=True)
    kept = [(name, cells) for name, cells in zip(header, columns, strict=True) if name or any(map(str.strip, cells))]
    return Table(path, [n for n, _ in kept], [line for line, _ in rows], [c for _, c in kept], delimiter, decimal)


def _rows(text: str, delimiter: str) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if delimiter == " " and cells[:1] == ["#"] and reader.line_num == 1:
            cells = cells[1:]
        if any(map(str.strip, cells)):
            yield reader.line_num, cells


def _check_quotes(path: Path, text: str, delimiter: str) -> None:
    """A cell may hold a line break, but one that a stray quote opens swallows the rows after it."""
    reader, start = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for _ in reader:
            start = reader.line_num + 1
    except csv.Error:
        raise UserError(f"{path}, row {start}: a quote is not closed at the end of its cell") from None


def _survey(text: str, delimiter: str, expected: Sequence[str]) -> tuple[tuple[float, ...], str, int, bool]:
    """How well the delimiter fits, the row at which the table starts, and whether that row is a header."""
    try:
        rows = [cells for _, cells in islice(_rows(text, delimiter), LOOKAHEAD)]
    except csv.Error:  # With the wrong delimiter, a row of a wide table is one cell that is too long.
        return (-1,), delimiter, 0, False
    wanted = set(map(_fold, expected))
    matches = [len(wanted & {_fold(clean(cell).removeprefix("# ")) for cell in cells}) for cells in rows]
    best = max(matches, default=0)
    first = next((i for i, cells in enumerate(rows) if _is_data(cells)), len(rows))
    if best:
        start, has_header = matches.index(best), True
    else:
        has_header = 0 < first < len(rows) and _filled(rows[first - 1]) >= _filled(rows[first]) - 1
        start = first - has_header
    body = rows[start + has_header :]
    cells = [cell for row in body for cell in row if cell.strip()]
    numeric = sum(map(is_number, cells)) / max(len(cells), 1)
    aligned = sum(abs(_filled(row) - _filled(rows[start])) == 0 for row in body) / max(len(body), 1)
    # Between equals, a comma that splits every row, the header too, is a delimiter and not a decimal mark.
    splits = bool(body) and _filled(rows[start]) > 1
    return (best, splits and numeric > 0.3 and has_header, numeric, aligned, splits), delimiter, start, has_header


def _is_data(cells: list[str]) -> bool:
    """Whether more of the cells are numbers than words; a label in front is allowed."""
    words = [cell for cell in cells if not is_missing(cell) and not is_number(cell)]
    return any(map(is_number, cells)) and (len(words) <= 1 or 2 * len(words) <= len(cells))


def _is_row(cells: list[str]) -> bool:
    """Whether cells that start with # are no comment: spreadsheets write #N/A, and people #1."""
    return is_missing(cells[0]) or _is_data(cells) or (len(cells) > 1 and cells[0][1:].isdecimal())


def _filled(cells: list[str]) -> int:
    return max((j + 1 for j, cell in enumerate(cells) if cell.strip()), default=0)


def _fold(name: str) -> str:
    return re.sub(r"[\s_]+", "_", name.strip()).casefold()
