"""Check where a run on images may be written, and read what it has stored about its data."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from trainkeel.checkpoints.manager import run_checkpoints
from trainkeel.errors import UserError
from trainkeel.io.atomic import PathLike, check_output, refuse_url
from trainkeel.vision.sources.dispatch import without_built_in
from trainkeel.vision.sources.listing import READABLE, suffix, walk


def run_identity(out: PathLike) -> Mapping[str, str]:
    """Return the fingerprints that the run in `out` has stored of its data, or none for a new run."""
    saved = (checkpoint.about for checkpoint in reversed(run_checkpoints(Path(out)).all()))
    return next((about["identity"] for about in saved if "identity" in about), {})


def check_run_folder(out: PathLike, config: object, path_keys: Mapping[str, Sequence[str]], *others: object) -> None:
    """Refuse to start a run in one of its own inputs, or in a sub-folder that holds some of its images.

    Args:
        out: The run's folder. One that holds a run already may continue.
        config: The run's config.
        path_keys: The keys of each section of the config that name files.
        others: Further inputs, such as the model of `--from`.
    """
    if run_checkpoints(Path(refuse_url(out))).all():
        return
    named = (getattr(getattr(config, name, None), key, None) for name, keys in path_keys.items() for key in keys)
    paths = without_built_in([*named, *others])
    folder = check_output(out, folder=True, inputs=paths)
    # A folder source skips run folders, so images in this one would drop out of the data.
    source = _folder_around(folder, paths) if folder.is_dir() else None
    if source:
        for name in walk(folder):
            if suffix(name) in READABLE | {"tar", "parquet"}:
                raise UserError(f"{out} holds images of {source}, such as {name}; give the run a folder of its own")


def _folder_around(folder: Path, paths: Iterable[object]) -> object:
    """Return the first of the `paths` that contains `folder`, or None."""
    places = folder.resolve().parents
    return next((x for x in paths if isinstance(x, str | os.PathLike) and Path(x).resolve() in places), None)
