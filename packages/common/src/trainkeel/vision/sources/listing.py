"""List the files of a folder or an archive, and tell which of them are images."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from trainkeel.errors import UserError
from trainkeel.io.ownership import RUN_CONTENTS, is_run_folder

logger = logging.getLogger(__name__)

READABLE = {
    *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "avif", "gif", "bmp", "tga", "jp2"),
    *("tif", "tiff", "ppm", "pgm", "pbm", "pnm", "npy"),
}
# These formats are refused, since skipping them would quietly train on only a part of the user's pictures.
UNREADABLE = {
    *("heic", "heif", "hif", "jxl", "exr", "psd", "dcm", "fits", "czi", "nd2"),
    *("raw", "dng", "cr2", "cr3", "crw", "nef", "nrw", "arw", "orf", "raf", "rw2", "pef", "srw"),
}
SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__"}


def suffix(name: str) -> str:
    """Return a name's last extension in lower case, without its dot."""
    _, dot, extension = name.rpartition("/")[2].rpartition(".")
    return extension.lower() if dot else ""


def portable(name: str) -> str:
    """Return a name in the form that is the same on every system. macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", name)


def is_ignored(name: str) -> bool:
    """Return whether a relative name is hidden or belongs to the operating system, or lies in such a folder."""
    return any(part.startswith(".") or part.lower() in SYSTEM_FILES for part in name.split("/"))


def walk(root: Path) -> dict[str, int]:
    """Return the size of each file below `root`, by relative name. Links are followed, but not to a folder above."""
    sizes = {}
    resolved = root.resolve()
    # A run that is written into its data folder, or below it, must not train on the pictures that it logs.
    run_files = RUN_CONTENTS if is_run_folder(root) else ()
    # Each entry is a folder's relative name and the inodes of the folders above it, which reveal a cycle of links.
    pending = [("", {_inode(folder) for folder in (resolved, *resolved.parents)})]
    while pending:
        prefix, above = pending.pop()
        try:
            with os.scandir(root / prefix) as entries:
                for entry in entries:
                    if is_ignored(entry.name) or prefix + entry.name in run_files:
                        continue
                    if not entry.is_dir():
                        if entry.is_symlink() and not Path(entry).exists():
                            sizes[prefix + entry.name] = 0  # If it is an image, reading it will name it.
                        elif entry.is_file():
                            sizes[prefix + entry.name] = entry.stat().st_size
                    elif (inode := _inode(Path(entry))) not in above and not is_run_folder(Path(entry)):
                        pending.append((f"{prefix}{entry.name}/", above | {inode}))
        except OSError as error:
            raise UserError(f"{error.filename or root / prefix}: {error.strerror}") from error
    return sizes


def select_images(names: Iterable[str], source: str, used: Iterable[str] = ()) -> list[str]:
    """Return the images among `names`, sorted. Other files are counted in the log, except those in `used`."""
    images, others = [], []
    quiet = {name.lower() for name in used}
    for name in sorted(names, key=portable):
        if is_image(name, source):
            images.append(name)
        elif name.lower() not in quiet:
            others.append(name)
    if not images:
        raise UserError(f"{source} holds no images" + (f", only other files such as {others[0]}" if others else ""))
    log_skipped(others, source)
    return images


def is_image(name: str, folder: object) -> bool:
    """Return whether the file has an image's extension. An image in a format that cannot be read is refused."""
    extension = suffix(name)
    if extension in UNREADABLE:
        raise UserError(f"{folder}/{name}: .{extension} images cannot be read; convert them to JPEG, PNG or TIFF")
    return extension in READABLE


def log_skipped(names: list[str], source: str) -> None:
    """Log how many files of a source are not used, and warn of one that may hold labels."""
    if names:
        logger.info("%s: skipped %d other file(s), such as %s", source, len(names), names[0])
    if table := next((name for name in names if name.rpartition("/")[2].lower() == "metadata.parquet"), None):
        logger.warning("%s/%s is not read; if it holds labels, save it as metadata.csv", source, table)


def warn_of_repeats(names: Iterable[str], archive: str) -> None:
    """Warn if an archive holds several members of one name, as after appending to it or joining two."""
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        logger.warning(
            "%s holds %d name(s) more than once, such as %s; only the last of each is read",
            *(archive, len(repeated), repeated[0]),
        )


def _inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
