"""Refuses an output that would destroy what a command reads, or what a run or an export owns."""

import fnmatch
import mimetypes
import os
import re
from collections.abc import Iterable
from pathlib import Path

from trainkeel.errors import UserError
from trainkeel.io.ownership import MANIFEST, RUN_CONTENTS, is_run_folder, read_manifest


def refuse_owned(out: Path) -> None:
    """Refuse a place that belongs to any run, checkpoint or export, whether or not the command reads that one."""
    for place in dict.fromkeys([_real(out.parent) / out.name, _real(out)]):  # A checkpoint may be a link.
        for folder in place.parents:
            inside = place.relative_to(folder)
            if any(map(inside.is_relative_to, RUN_CONTENTS)) and is_run_folder(folder):
                raise UserError(f"{out} belongs to the run in {folder}; choose another place for the output")
            manifest = read_manifest(folder)
            if manifest is not None and inside.as_posix() in (MANIFEST, *manifest[1]):
                raise UserError(f"{out} is a part of {folder}; writing there would destroy it")


def refuse_inputs(out: Path, inputs: Iterable[object]) -> None:
    """Refuse a place that is one of the inputs, or that would change a folder of data among them."""
    for item in inputs:
        if not isinstance(item, str | os.PathLike) or not os.fspath(item):
            continue
        source = _real(item)
        if _is_read_as(out, source):
            raise UserError(f"{out} is an input; writing there would destroy it")
        if _changes_data_folder(out, source):
            raise UserError(f"{out} is inside the input {item}; writing there would change the data")


def _real(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111


def _is_read_as(out: Path, source: Path) -> bool:
    """Return whether `source` names `out` itself, a member of the archive `out`, or a pattern that `out` fits."""
    if not out.exists():
        return False
    if os.path.exists(source):  # noqa: PTH110 (Unlike pathlib, it takes text that is too long for a name.)
        return out.samefile(source)
    pattern = re.sub(r"\{[^{}]*\}", "*", str(source))
    return out.is_file() and (_real(out) in source.parents or fnmatch.fnmatchcase(str(_real(out)), pattern))


def _changes_data_folder(out: Path, source: Path) -> bool:
    """Return whether `out` would replace a file below the folder `source`, or add a picture to it."""
    is_picture = (mimetypes.guess_type(out.name)[0] or "").startswith("image/")
    if not (out.is_file() or is_picture):
        return False
    for place in (_real(out.parent) / out.name, _real(out)):
        if place.parent == source and place.suffix.lower() == ".npz":
            continue  # No reader of a folder opens it, so tokens or statistics may be written there again.
        if source in place.parents:
            # Runs and exports hold no data, and the readers of folders pass over a run.
            between = [folder for folder in place.parents if folder.is_relative_to(source)]
            if not any(is_run_folder(folder) or read_manifest(folder) for folder in between):
                return True
    return False
