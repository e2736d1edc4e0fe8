"""Folders that are complete or invisible, with a manifest of every file's checksum."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError

from trainkeel.errors import RunError, UserError
from trainkeel.files import fsync, sha256, temporary_beside
from trainkeel.ranks import Ranks

MANIFEST = "manifest.json"
VERSION = 1


def write_sealed(target: Path, kind: str, fill: Callable[[Path], object], ranks: Ranks | None = None) -> None:
    """Let every rank `fill` a temporary folder, which becomes `target` once all of it is on the disk."""
    ranks = ranks or Ranks()
    target = target.resolve()
    folder = ranks.on_main(lambda: temporary_beside(target))
    try:
        ranks.on_main(lambda: folder.mkdir(parents=True))
        ranks.on_all(lambda: fill(folder))
        ranks.on_main(lambda: _seal(folder, target, kind))
    except (OSError, SafetensorError) as error:
        raise RunError(f"could not write {target}: {error}; what was saved before is intact") from error
    finally:
        if ranks.is_main:
            shutil.rmtree(folder, ignore_errors=True)


def _seal(folder: Path, target: Path, kind: str) -> None:
    paths = sorted(folder.rglob("*"))
    files = {path.relative_to(folder).as_posix(): sha256(path) for path in paths if path.is_file()}
    (folder / MANIFEST).write_text(json.dumps({"format": kind, "version": VERSION, "sha256": files}, indent=1))
    for path in [*paths, folder / MANIFEST, folder]:
        fsync(path)
    old = target.rename(temporary_beside(target)) if target.exists() else None
    folder.rename(target)
    fsync(target.parent)
    if old:
        shutil.rmtree(old)


def read_manifest(folder: Path) -> tuple[str, dict[str, str]] | None:
    """The kind of a sealed folder and its files' checksums, or None if it has no manifest of ours."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        kind, version, files = str(manifest["format"]), int(manifest["version"]), dict(manifest["sha256"])
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None
    if version > VERSION:  # Not damage: it must not be passed over for an older one.
        raise UserError(f"{folder} has format version {version}; this trainkeel reads up to {VERSION}, so upgrade it")
    return (kind, files) if files and all(isinstance(name, str) for name in files) else None


def find_damage(folder: Path) -> str | None:
    """What is wrong with a sealed folder, or None if every file verifies."""
    manifest = read_manifest(folder)
    if manifest is None:
        return f"{MANIFEST} is missing or unreadable"
    for name, digest in manifest[1].items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            return f"{MANIFEST} names {name!r}, which is outside the folder"
        try:
            if not (folder / name).is_file():
                return f"{name} is missing"
            if sha256(folder / name) != digest:
                return f"{name} does not match its checksum"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
    return None
