"""One cell of a table as a number. What could mean two numbers is refused, not guessed."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

Decimal = Literal[".", ","]
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "missing", "<na>", "-", "–", "—", "?", "."}
MISSING |= {"#div/0!", "#value!", "#num!", "#nv"}
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\ufeff"))
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # As East Asian keyboards type digits and signs.


def _spelling(mark: str, thousands: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}([{thousands} '’])\d{{3}}(?:\1\d{{3}})*|\d+"  # One kind of separator throughout.
    # Fortran writes its D after a fraction or before a sign. Without either, as in 3d6, it is a name.
    fortran = rf"(?:\d+[{mark}]\d*|[{mark}]\d+)d[+-]?\d+|\d+d[+-]\d+"
    return re.compile(rf"[+-]?(?:(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d+)?|{fortran}|inf(?:inity)?)")


_SPELLINGS: dict[Decimal, re.Pattern[str]] = {".": _spelling(".", ","), ",": _spelling(",", ".")}
_PLAIN = {".": str.maketrans("d", "e", ", '’"), ",": str.maketrans("d,", "e.", ". '’")}


class Unreadable(ValueError):
    pass


def clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).translate(_INVISIBLE).replace("\xa0", " ").strip()


def _readings(cell: str) -> dict[Decimal, float]:
    """The number under each decimal mark that fits."""
    text = clean(cell).translate(_FULL_WIDTH).lower().replace("−", "-").replace("\u202f", " ").replace("\u2009", " ")
    if text.startswith(("'", '="')):  # A spreadsheet's ways to keep a number as text.
        text = text.strip("'=\"")
    fits = (mark for mark, spelling in _SPELLINGS.items() if len(text) < 400 and spelling.fullmatch(text))
    return {mark: float(text.translate(_PLAIN[mark])) for mark in fits}


def is_number(cell: str) -> bool:
    return bool(_readings(cell))


def is_missing(cell: str) -> bool:
    return clean(cell).lower() in MISSING


def decimal_marks(cells: Iterable[str]) -> set[Decimal]:
    """The marks that some cell proves, by making sense with that one only."""
    unproved: set[Decimal] = {".", ","}
    for cell in cells:
        if any(mark in cell for mark in unproved) and len(readings := _readings(cell)) == 1:
            unproved -= readings.keys()
    return {mark for mark in _SPELLINGS if mark not in unproved}


def read_number(cell: str, decimal: Decimal | None) -> float:
    readings = _readings(cell)
    if decimal in readings:
        return readings[decimal]
    if decimal is None and len(values := set(readings.values())) == 1:
        return values.pop()
    if is_missing(cell):
        return math.nan
    if len(readings) == 2:
        either = " or ".join(f"{value:g}" for value in sorted(readings.values()))
        raise Unreadable(f"{cell.strip()!r} could be {either}; set data.decimal to point or comma")
    mark = f" with a decimal {'point' if decimal == '.' else 'comma'}" if readings else ""
    raise Unreadable(f"{cell.strip()[:40]!r} is not a number{mark}")
