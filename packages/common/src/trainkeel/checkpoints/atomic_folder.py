"""Atomic folders, which are either complete or absent and have a manifest of every file's checksum."""

import json
import logging
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from safetensors import SafetensorError

from trainkeel.errors import RunError
from trainkeel.io.atomic import TEMPORARY, remove_folder, sha256, swap_folder, temporary_beside, unused_name
from trainkeel.io.ownership import MANIFEST as MANIFEST
from trainkeel.io.ownership import VERSION, foreign_files
from trainkeel.io.ownership import read_manifest as read_manifest
from trainkeel.ranks import Ranks

log = logging.getLogger(__name__)
_donor: ContextVar[tuple[Path | None, Path | None]] = ContextVar("donor", default=(None, None))


def write_atomic_folder(target: Path, kind: str, fill: Callable[[Path], object], ranks: Ranks | None = None) -> None:
    """Let every rank `fill` a temporary folder, which becomes `target` once all of it is on the disk.

    An earlier `target` is deleted only if its manifest lists all that it holds. Any other is kept as `replaced-NAME`.
    """
    ranks = ranks or Ranks()
    folder = AtomicFolder(target, ranks)
    folder.fill(fill)
    ranks.on_main(lambda: folder.seal(kind))


class AtomicFolder:
    """A folder under a temporary name. All ranks `fill` it, and then rank 0 can `seal` it, also in another thread."""

    def __init__(self, target: Path, ranks: Ranks) -> None:
        self.target, self.ranks = target.resolve(), ranks
        self.folder = ranks.on_main(lambda: temporary_beside(self.target))

    def fill(self, fill: Callable[[Path], object]) -> None:
        """Let every rank write into the temporary folder."""
        with self._removed_on_failure():
            self.ranks.on_main(lambda: self.folder.mkdir(parents=True, exist_ok=True))
            self.ranks.on_all(lambda: fill(self.folder))

    def seal(self, kind: str, finish: Callable[[Path], object] = lambda folder: None) -> None:
        """Let `finish` write the last files, add the manifest, and rename the folder to its target."""
        with self._removed_on_failure():
            finish(self.folder)
            _seal(self.folder, self.target, kind)

    @contextmanager
    def _removed_on_failure(self) -> Iterator[None]:
        """Delete the temporary folder if the block fails."""
        try:
            yield
        except BaseException as error:
            if self.ranks.is_main:
                shutil.rmtree(self.folder, ignore_errors=True)
            if isinstance(error, OSError | SafetensorError):
                raise RunError(f"could not write {self.target}: {error}; what was saved before is intact") from error
            raise


def _seal(folder: Path, target: Path, kind: str) -> None:
    names = [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file()]
    known = _shared_checksums(folder)
    files = {name: known.get(name) or sha256(folder / name) for name in names}
    (folder / MANIFEST).write_text(json.dumps({"format": kind, "version": VERSION, "sha256": files}, indent=1))
    # The old folder gets no temporary name, so that a kill between the two renames cannot get it cleared away.
    old = unused_name(target, "replaced")
    swap_folder(folder, target, old)
    if not old.exists():
        return
    if old.is_dir() and not foreign_files(old):
        remove_folder(old)
    else:
        log.warning("%s held files that are not in its manifest, so it is kept as %s", target, old.name)


@contextmanager
def sharing(donor: Path | None, apart_from: Path | None = None) -> Iterator[None]:
    """Let `share_earlier` link to the files of the checkpoint `donor`, except those it shares with `apart_from`."""
    token = _donor.set((donor, apart_from))
    try:
        yield
    finally:
        _donor.reset(token)


def share_earlier(*paths: Path) -> bool:
    """In `save_to`, hard-link these files from an earlier checkpoint that has them, and say whether that worked.

    Use it for files whose name stands for their content. They are then not written again, and take up room until the
    last checkpoint that has them is pruned. A file that no longer verifies is not passed on.
    """
    folder = next((parent for parent in paths[0].parents if parent.name.startswith(TEMPORARY)), None)
    earlier, apart_from = _donor.get()
    if folder is None or earlier is None or (manifest := read_manifest(earlier)) is None:
        return False
    names = [path.relative_to(folder).as_posix() for path in paths]
    try:
        if apart_from and any(_same(earlier / name, apart_from / name) for name in names):
            return False
        if any(name not in manifest[1] or sha256(earlier / name) != manifest[1][name] for name in names):
            return False
        for name in names:
            (folder / name).hardlink_to(earlier / name)
    except OSError:  # A file is gone, or the file system has no links.
        for path in paths:
            path.unlink(missing_ok=True)  # Writing to a link would change the earlier checkpoint.
        return False
    return True


def _shared_checksums(folder: Path) -> dict[str, str]:
    """Return the checksums of the files that `share_earlier` has linked and verified, to spare hashing them again."""
    found: dict[str, str] = {}
    for earlier in sorted(folder.parent.glob("step_*"), key=lambda path: (len(path.name), path.name))[-2:]:
        _, files = read_manifest(earlier) or ("", {})
        found |= {name: digest for name, digest in files.items() if _same(folder / name, earlier / name)}
    return found


def _same(a: Path, b: Path) -> bool:
    return a.is_file() and b.is_file() and a.samefile(b)


def find_damage(folder: Path, unread: Collection[str] = ()) -> str | None:
    """Return an atomic folder's first verification error, or None. Sub-folders in `unread` are not checked."""
    manifest = read_manifest(folder)
    if manifest is None:
        return f"{MANIFEST} is missing or unreadable"
    for name, digest in manifest[1].items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            return f"{MANIFEST} names {name!r}, which is outside the folder"
        if name.partition("/")[0] in unread:
            continue
        try:
            if not (folder / name).is_file():
                return f"{name} is missing"
            if sha256(folder / name) != digest:
                return f"{name} does not match its checksum"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
    return None
