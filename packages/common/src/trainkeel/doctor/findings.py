"""Turns the outcomes into plain values and into a table, neither of which shows a private path."""

import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainkeel.doctor.checks import KINDS, START
from trainkeel.doctor.examination import Examination
from trainkeel.doctor.system import describe_system

MAX_DETAIL = 240
COLUMNS = ("package", "check", "subject", "status", "seconds", "detail")
UNHEALTHY = ("failed", "unfinished")
FOLDERS = re.compile(r"(?<![\w./…])/(?:[^\s/'\"]+/)+")  # An absolute path without its last part.


def collect_findings(
    examinations: Sequence[Examination], environment: Mapping[str, str], scratch: str, seconds: float
) -> dict[str, Any]:
    """Return what `run_doctor` returns. `environment` was the workers', and they wrote into the folder `scratch`."""
    libraries = [name for examination in examinations for name in examination.libraries]
    system = describe_system(libraries, environment["OMP_NUM_THREADS"])
    started = [examination for examination in examinations if examination.device]
    system["devices"] = "; ".join(dict.fromkeys(each.outcomes[START].detail for each in started)) or "none was opened"
    has_gpu = system["driver"].startswith("NVIDIA") or any(each.device != "cpu" for each in started)
    if has_gpu and (idle := [each.name for each in started if each.device == "cpu"]):
        system["note"] = f"there is a GPU, but these ran on the CPU: {', '.join(idle)}"
    rows: list[dict[str, Any]] = []
    for examination in examinations:
        for check, outcome in examination.outcomes.items():
            text = f"on {examination.device}" if check == START and examination.device else outcome.detail
            detail = " ".join(without_paths(text, scratch).split())[:MAX_DETAIL]
            values = examination.name, check.kind, check.subject, outcome.status, round(outcome.seconds, 1), detail
            log = {"log": without_paths(outcome.log, scratch)} if outcome.status == "failed" else {}
            rows.append(dict(zip(COLUMNS, values, strict=True)) | log)
    ok = bool(started) and not any(row["status"] in UNHEALTHY for row in rows)
    return {"ok": ok, "system": system, "seconds": round(seconds, 1), "rows": rows}


def without_paths(text: str, scratch: str) -> str:
    """Shorten each absolute path to its part below the import path, the scratch folder or else its own folder."""
    for root in sorted({scratch, *(str(Path(entry).absolute()) for entry in sys.path)} - {"/"}, key=len, reverse=True):
        text = text.replace(f"{root}/", "…/")
    if len(home := str(Path("~").expanduser())) > 1:  # It may hold spaces, and may end the path.
        text = re.sub(rf"{re.escape(home)}(?![\w.-])", "/home", text)
    return FOLDERS.sub("…/", text)


def format_findings(findings: Mapping[str, Any]) -> str:
    """Return the header, the rows as a Markdown table, and the lines that sum them up."""
    lines = [f"- {title}: {text}" for title, text in findings["system"].items()]
    cells = [[_cell(row, column) for column in COLUMNS] for row in findings["rows"]]
    # The last column is not padded, since one long error would widen every row.
    widths = [max(map(len, column)) for column in zip(COLUMNS, *cells, strict=True)][:-1] + [0]  # noqa: RUF005
    rule = ["-" * max(width, 3) for width in widths]
    lines.append("")
    for row in (COLUMNS, rule, *cells):
        lines.append("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
    counts = Counter(row["status"] for row in findings["rows"])
    total = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    if counts["unfinished"]:
        total += f", {counts['unfinished']} unfinished"
    lines += ["", f"{total}, in {findings['seconds']:.0f} s."]
    if note := findings["system"].get("note"):  # The header has scrolled out of sight by now.
        lines.append(f"Note: {note}.")
    if counts["unfinished"]:
        left = {row["check"] for row in findings["rows"] if row["status"] == "unfinished"}
        flags = " ".join(f"--check {kind}" for kind in KINDS if kind in left or START.kind in left)
        lines.append(f"INCOMPLETE: the time ran out. To run the unfinished rows without that limit, add {flags}")
    if counts["failed"]:
        lines.append("With --json, each failed row also has the end of its log.")
    elif not counts["passed"]:
        lines.append("No package could be checked.")
    return "\n".join(lines)


def _cell(row: Mapping[str, Any], column: str) -> str:
    if column == "seconds" and row["status"] == "skipped":
        return ""
    text = str(row[column]).replace("|", "\\|")
    return text.upper() if column == "status" and text in UNHEALTHY else text
