"""The checkpoint folders that the original project has released on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from trainkeel.errors import UserError, import_extra
from trainkeel.io import PathLike, refuse_url

# The preset that each released folder was trained with.
RELEASED_PRESETS = {
    "1d-tokenizer": "1d",
    "ar-1d-base": "1d",
    "2d-tokenizer": "2d",
    "ar-2d-base": "2d",
    "prologue-b-tokenizer": "prologue-b-b",
    "prologue-l-tokenizer": "prologue-l-b",
    "prologue-post-tokenizer": "prologue-post",
    "ar-prologue-post-b": "prologue-post",
    "prologue-onestage-joint": "prologue-onestage",
    **{f"ar-prologue-{a}-{b}": f"prologue-{a}-{b}" for a in ("b", "l") for b in ("b", "l", "xl")},
}


def fetch(folder: PathLike) -> Path:
    """Return a local folder. For `hf://OWNER/REPO/FOLDER`, first download its safetensors files, but no pickles."""
    name = os.fspath(folder)
    if not name.startswith("hf:"):
        return Path(refuse_url(folder))
    parts = re.fullmatch(r"hf:/+([\w.-]+/[\w.-]+)((?:/\w[\w.-]*)*)/?", name)
    if parts is None:
        raise UserError(f"{name}: expected hf://OWNER/REPO/FOLDER")
    hub = import_extra("huggingface_hub", "tokenizer-train", "hub")
    repository, inner = parts[1], Path(parts[2].strip("/"))
    try:
        root = hub.snapshot_download(repository, allow_patterns=[(inner / "model*.safetensors").as_posix()])
    except (OSError, ValueError) as error:
        raise UserError(f"{name} could not be downloaded: {str(error).strip().splitlines()[0]}") from error
    return Path(root) / inner
