"""Formatting measured rows as Markdown tables, and writing them into the benchmarks page."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]
FIRST = ("case", "peer")
HIDDEN = ("name", "machine")
# A table of the page: `<!-- bench: NAME... -->`, or `<!-- bench: NAME... | COLUMN | COLUMN -->` for some columns only.
SECTION = re.compile(r"(<!-- bench: ([\w -]+)((?: \| [^|\n]+)*) -->\n).*?(<!-- /bench -->)", re.DOTALL)


def missed(row: Row) -> bool:
    """Return whether the row has a target, and a ratio below it."""
    return row.get("target") is not None and row.get("ratio") is not None and row["ratio"] < row["target"]


def _cell(row: Row, key: str) -> str:
    if (value := row.get(key)) is None:
        return ""
    if not isinstance(value, float):
        return str(value)
    # A miss by a hair must not be rounded up to its target.
    digits = 4 if key == "ratio" and missed(row) and f"{value:.3g}" == f"{row['target']:.3g}" else 3
    text = f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.{digits}g}"
    return f"**{text}, missed**" if key == "ratio" and missed(row) else text


def markdown(rows: Sequence[Row], columns: Sequence[str] = ()) -> str:
    """Return the rows as a table, with the given columns or else with all that hold a value."""
    filled = dict.fromkeys(key for row in rows for key, value in row.items() if value is not None)
    if not columns:
        columns = [key for key in FIRST if key in filled] + [key for key in filled if key not in FIRST + HIDDEN]
    cells = ([_cell(row, key) for key in columns] for row in rows)
    lines = [[key[0].upper() + key[1:] for key in columns], ["---"] * len(columns), *cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def fill(page: str, rows: Sequence[Row]) -> str:
    """Replace the table after each `<!-- bench: NAME... -->` for all of whose names there are rows."""

    def section(found: re.Match[str]) -> str:
        groups = [[row for row in rows if row["name"] == name] for name in found[2].split()]
        if not all(groups):
            return found[0]
        shown = [row for group in groups for row in group]
        machines = "; ".join(dict.fromkeys(row["machine"] for row in shown))
        columns = found[3].split(" | ")[1:]
        return f"{found[1]}{markdown(shown, columns)}\n\n`bench {found[2]}`: {machines}.\n{found[4]}"

    return SECTION.sub(section, page)
