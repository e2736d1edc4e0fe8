"""Recognises the folders that trainkeel wrote. Nothing is deleted or replaced without one of these proofs."""

import json
from pathlib import Path

from trainkeel.errors import UserError

MANIFEST, VERSION = "manifest.json", 1
CHECKPOINT, EXPORT = "trainkeel-checkpoint", "trainkeel-export"
LOCK, METRICS, EVENTS = ".lock", "metrics.jsonl", "tensorboard/events.out.tfevents.trainkeel"
SUPERSEDED = "superseded"
# What a run writes into its folder and cannot make again on request, as it can its report.
RUN_FILES = ("config.yaml", METRICS, "results.json", EVENTS, "wandb/id", LOCK)
RUN_CONTENTS = (*RUN_FILES, "checkpoints", "media", "cache", SUPERSEDED)


def read_manifest(folder: Path) -> tuple[str, dict[str, str]] | None:
    """Return the kind of an atomic folder and its files' checksums, or None if it has no manifest of ours."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        kind, version, files = str(manifest["format"]), int(manifest["version"]), dict(manifest["sha256"])
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None
    if version > VERSION:  # This is no verification error, so an older checkpoint must not stand in.
        raise UserError(f"{folder} has format version {version}; this trainkeel reads up to {VERSION}, so upgrade it")
    return (kind, files) if files and all(isinstance(name, str) for name in files) else None


def has_checkpoint_manifest(folder: Path) -> bool:
    manifest = read_manifest(folder)
    return manifest is not None and manifest[0] == CHECKPOINT


def foreign_files(folder: Path) -> list[str]:
    """Return the files and links below an atomic folder that its manifest does not list; without one, all of them."""
    manifest = read_manifest(folder)
    ours = {MANIFEST, *manifest[1]} if manifest else set()
    found = {
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()
    }
    return sorted(found - ours)


def is_run_folder(folder: Path) -> bool:
    """Return whether a run has written to the folder.

    Other tools also have a `.lock` and `checkpoints/step_100`. The event file and the manifests carry our name.
    """
    if (folder / LOCK).exists() and (folder / EVENTS).exists():
        return True
    return any(map(has_checkpoint_manifest, folder.glob("checkpoints/step_*")))
