"""The files of `run.profile`: a numbered folder for each start of a run, with a trace and a summary."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainkeel.errors import UserError
from trainkeel.io.text import read_json

PROFILES, TRACE, SUMMARY = "profile", "trace.json", "summary.json"


def _numbered(run: Path) -> dict[int, Path]:
    return dict(sorted((int(path.name), path) for path in run.glob(f"{PROFILES}/*") if path.name.isdecimal()))


def next_profile_folder(run: Path) -> Path:
    """Return a folder that does not exist yet, so that a new profile replaces nothing."""
    return run / PROFILES / str(max(_numbered(run), default=0) + 1)


def read_profile(run: Path) -> dict[str, Any] | None:
    """Return the summary of a run's newest profile, with its `sentence` and the name of its `trace`, or None."""
    for folder in reversed(_numbered(run).values()):
        if (folder / SUMMARY).is_file():
            summary = read_json(folder / SUMMARY)
            try:
                return {**summary, "sentence": describe(summary), "trace": f"{PROFILES}/{folder.name}/{TRACE}"}
            except (KeyError, TypeError, ValueError):
                raise UserError(f"{folder / SUMMARY} is not the summary of a profile") from None
    return None


def describe(summary: Mapping[str, Any]) -> str:
    """Say in one sentence where the time of the profiled steps went."""
    steps = f"Steps {summary['first_step']} to {summary['last_step']}"
    shares = ", ".join(f"{row['phase']} {row['percent']:.0f}%" for row in summary["phases"])
    return f"{steps} took {summary['ms_per_step']:,.1f} ms each: {shares}."
