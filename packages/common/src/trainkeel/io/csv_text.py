"""Writes CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def csv_bytes(rows: Iterable[Iterable[Any]], line_end: str = "\r\n") -> bytes:
    """Return the rows as CSV in UTF-8. Text that a spreadsheet would run as a formula gets a leading `'`."""
    text = io.StringIO()
    safe = ([f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator=line_end).writerows(safe)
    return text.getvalue().encode(errors="replace")
