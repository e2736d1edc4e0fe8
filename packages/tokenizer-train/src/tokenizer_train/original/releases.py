"""The original's released folders on the Hugging Face hub."""

import os
import re
from pathlib import Path

from trainkeel.errors import UserError, import_extra
from trainkeel.io import PathLike, refuse_url

PRESETS = {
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


def released_preset(folder: PathLike) -> str | None:
    return PRESETS.get(Path(folder).name)


def fetch(folder: PathLike) -> Path:
    """A local folder as it is; `hf://OWNER/REPO/FOLDER` after downloading its safetensors files, and no pickles."""
    name = os.fspath(folder)
    if not name.startswith("hf:"):
        return Path(refuse_url(folder))
    parts = re.fullmatch(r"hf:/+([\w.-]+/[\w.-]+)((?:/\w[\w.-]*)*)/?", name)
    if parts is None:
        raise UserError(f"{name}: expected hf://OWNER/REPO/FOLDER")
    hub, inner = import_extra("huggingface_hub", "tokenizer-train", "hub"), Path(parts[2].strip("/"))
    try:
        root = hub.snapshot_download(parts[1], allow_patterns=[(inner / "model*.safetensors").as_posix()])
    except (OSError, ValueError) as error:
        raise UserError(f"{name} could not be downloaded: {str(error).strip().splitlines()[0]}") from error
    return Path(root) / inner
