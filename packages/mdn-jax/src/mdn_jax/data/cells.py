"""Reads one cell of a table as a number. A cell that could mean two numbers is refused.

A cell is matched against both conventions before `float` converts it. Lenient readers such as pandas drop a thousands
mark wherever it stands, so they would read 1,5 as 15.
"""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

Decimal = Literal[".", ","]
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "missing", "<na>", "-", "–", "—", "?", "."}
MISSING |= {"#div/0!", "#value!", "#num!", "#nv"}  # Spreadsheets write these for a formula that failed.
ADVICE = "set data.decimal to point or comma"
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\ufeff"))
# These become ASCII: the full-width characters of East Asian keyboards, the minus sign and the thin spaces.
_ASCII = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)} | {0x2212: "-", 0x202F: " ", 0x2009: " "}


def _spelling(mark: str, thousands: str) -> re.Pattern[str]:
    """Return the pattern of a number with this decimal mark."""
    whole = rf"[1-9]\d{{0,2}}([{thousands} '’])\d{{3}}(?:\1\d{{3}})*|\d+"  # All groups have the same separator.
    # Fortran writes its D after a fraction or before a sign. Without either, as in 3d6, it is a name.
    fortran = rf"(?:\d+[{mark}]\d*|[{mark}]\d+)d[+-]?\d+|\d+d[+-]\d+"
    return re.compile(rf"[+-]?(?:(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d+)?|{fortran}|inf(?:inity)?)")


_SPELLINGS: dict[Decimal, re.Pattern[str]] = {".": _spelling(".", ","), ",": _spelling(",", ".")}
_TO_PYTHON = {".": str.maketrans("d", "e", ", '’"), ",": str.maketrans("d,", "e.", ". '’")}


def clean(cell: str) -> str:
    """Return the cell without invisible characters or outer spaces."""
    return unicodedata.normalize("NFC", cell).translate(_INVISIBLE).replace("\xa0", " ").strip()


def _readings(cell: str) -> dict[Decimal, float]:
    """Return the cell's value under each decimal mark with which it is a number."""
    text = clean(cell).translate(_ASCII).lower()
    if text.startswith(("'", '="')):  # Spreadsheets keep a number as text in these two ways.
        text = text.strip("'=\"")
    marks = (mark for mark, spelling in _SPELLINGS.items() if len(text) < 400 and spelling.fullmatch(text))
    return {mark: float(text.translate(_TO_PYTHON[mark])) for mark in marks}


def is_number(cell: str) -> bool:
    return bool(_readings(cell))


def is_missing(cell: str) -> bool:
    return clean(cell).lower() in MISSING


def decimal_marks(cells: Iterable[str]) -> set[Decimal]:
    """Return the decimal marks that the cells prove. A cell proves a mark if it is a number with that one only."""
    unproved = set(_SPELLINGS)
    for cell in cells:
        if any(mark in cell for mark in unproved) and len(readings := _readings(cell)) == 1:
            unproved -= readings.keys()
    return set(_SPELLINGS) - unproved


def read_number(cell: str, decimal: Decimal | None) -> float:
    """Return the cell's number, or NaN if it is missing. Raise `ValueError` if it is text or ambiguous."""
    readings = _readings(cell)
    if decimal in readings:
        return readings[decimal]
    values = sorted(set(readings.values()))
    if decimal is None and len(values) == 1:
        return values[0]
    if is_missing(cell):
        return math.nan
    if len(values) == 2:
        raise ValueError(f"{cell.strip()!r} could be {values[0]:g} or {values[1]:g}; {ADVICE}")
    convention = f" with a decimal {'point' if decimal == '.' else 'comma'}" if readings else ""
    raise ValueError(f"{cell.strip()[:40]!r} is not a number{convention}")
