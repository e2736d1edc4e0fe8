"""Fetches exports from the Hugging Face Hub."""

import os
import re
from pathlib import Path

from trainkeel.errors import UserError, import_extra
from trainkeel.io.atomic import PathLike, refuse_url
from trainkeel.io.ownership import MANIFEST, read_manifest

_ID = re.compile(r"(hf:/+)?(\w[\w.-]*)/(\w[\w.-]*)(?:@([\w./-]+))?")
# These folder names never count as owners. From the wrong directory, `runs/mine` must not fetch a stranger's model.
_FOLDERS = re.compile(
    r"(run|out|output|result|checkpoint|ckpt|export|experiment|exp|log|model)s?|data|tmp|work|scratch"
)


def hub_id(path: PathLike) -> re.Match[str] | None:
    """Match a Hub id of the form `OWNER/NAME[@REVISION]`, or return None for a path.

    Where a folder `OWNER` exists, or `OWNER` is a usual name for one such as `runs`, the name is a path, and a mistyped
    one reaches no network. `hf://` in front of it always means the Hub.
    """
    named = _ID.fullmatch(os.fspath(path))
    if named is None or named[1]:
        return named
    return None if Path(named[2]).exists() or _FOLDERS.fullmatch(named[2].lower()) else named


def local_folder(path: PathLike) -> Path:
    """Return a path unchanged. For a Hub id, download the export and return its folder in the Hub's cache."""
    if (named := hub_id(path)) is None:
        return Path(refuse_url(path)).expanduser()
    repository, here = f"{named[2]}/{named[3]}", f"{path} does not exist here, and"
    try:
        hub = import_extra("huggingface_hub", "common", "hub")
        # The manifest names all that is fetched, and its folder names the commit that the rest must come from.
        folder = Path(hub.hf_hub_download(repository, MANIFEST, revision=named[4])).parent
        _, files = read_manifest(folder) or ("", {})
        for name in files:
            if not re.fullmatch(r"[\w-]+\.(json|safetensors)", name):
                raise UserError(f"{name!r} is no part of an export")
            hub.hf_hub_download(repository, name, revision=folder.name)
    except Exception as error:  # Its HTTP library's errors have no common base.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(f"{here} no export could be fetched from the Hub: {reason}") from error
    return folder
