"""Writes the folder of a checkpoint or an export."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainkeel.checkpoints.atomic_folder import MANIFEST, AtomicFolder, read_manifest
from trainkeel.checkpoints.checkpoint import ABOUT
from trainkeel.checkpoints.serialization import FolderState, Part, Snapshot
from trainkeel.errors import UserError
from trainkeel.io.atomic import PathLike, check_output, temporary_beside, to_json
from trainkeel.io.ownership import EXPORT
from trainkeel.ranks import Ranks

Buffers = dict[str, dict[str, Any]]  # Copies of tensors, by part and key.
Contents = Mapping[str, Part | bytes]


def begin_write(
    target: Path, kind: str, contents: Contents, about: Mapping[str, Any], ranks: Ranks, buffers: Buffers | None = None
) -> Callable[[], None]:
    """Copy the state on all ranks, and return a function with which rank 0 finishes writing the checkpoint."""
    files = {name: part for name, part in contents.items() if isinstance(part, bytes)}
    state = {name: part for name, part in contents.items() if not isinstance(part, bytes)}
    for name in files:
        if not re.fullmatch(r"[\w-]+\.\w+", name) or name.endswith((".json", ".safetensors")):
            raise ValueError(f"{name!r} cannot name a file: use a plain name with a suffix other than those of parts")
    for name in state:
        if not re.fullmatch(r"[\w-]+", name) or f"{name}.json" in (ABOUT, MANIFEST):
            raise ValueError(f"{name!r} cannot name a part: use letters, digits, _ and -, and not config or manifest")
    description = to_json({**about, "parts": list(state)}, indent=1)
    snapshots: list[Snapshot] = []

    def own_files(folder: Path) -> None:
        for name, part in state.items():
            if isinstance(part, FolderState):
                (folder / name).mkdir(exist_ok=True)
                part.save_to(folder / name)
            elif ranks.is_main or ranks.sharded:
                kept = buffers.setdefault(name, {}) if buffers is not None and ranks.is_main else None
                snapshots.append(Snapshot(name, part if isinstance(part, dict) else part.state_dict(), kept))

    def shards(folder: Path) -> None:
        for snapshot in snapshots:
            snapshot.write_shards(folder)

    def rest(folder: Path) -> None:
        for snapshot in snapshots:
            snapshot.write(folder)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        (folder / ABOUT).write_text(description)

    draft = AtomicFolder(target, ranks)
    draft.fill(own_files)
    if ranks.sharded:  # This is a separate step, so that no rank waits in a collective for one that has failed.
        draft.fill(shards)
    return lambda: draft.seal(kind, rest)


def write_export(folder: PathLike, state: Contents, **about: Any) -> Path:
    """Write weights and their metadata for sharing. An earlier export is replaced, but nothing else is.

    Args:
        folder: The export's folder.
        state: The objects to save, by the names of their parts. Bytes are written as they are, to a file of that name.
        about: Plain values for the metadata, such as `step`, `config` and `info`.

    Returns:
        The folder.

    Raises:
        UserError: If the folder holds anything other than an export.

    Example:
        >>> from trainkeel import open_checkpoint
        >>> folder = write_export("model", {"head": {"bias": 0.5}}, step=7)
        >>> open_checkpoint(folder).read("head")
        {'bias': 0.5}
    """
    folder = check_output(folder, folder=True)
    if folder.exists():
        kind, files = read_manifest(folder) or ("", {})
        ours = {MANIFEST, *files} if kind == EXPORT else set()
        if others := sorted(path.name for path in folder.iterdir() if path.name not in ours):
            raise UserError(f"{folder} holds {others[0]}, which is no part of an export; choose an empty folder")
    if folder.exists() and (folder.samefile(Path.cwd()) or folder.resolve().is_mount()):
        _export_in_place(folder, state, about)
    else:
        begin_write(folder, EXPORT, state, about, Ranks())()
    return folder


def _export_in_place(folder: Path, state: Contents, about: Mapping[str, Any]) -> None:
    """Export without renaming the folder, which would leave the shell in a deleted one, and which a mount refuses."""
    earlier, staged = list(folder.iterdir()), temporary_beside(folder / MANIFEST)
    begin_write(staged, EXPORT, state, about, Ranks())()
    for path in earlier:
        if not (staged / path.name).exists():
            path.unlink()
    for path in sorted(staged.iterdir(), key=lambda path: path.name == MANIFEST):  # It verifies only once all are in.
        path.replace(folder / path.name)
    staged.rmdir()
