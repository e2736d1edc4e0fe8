"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017): the whole set, and the sample that ships with this package."""

import gzip
import hashlib
import io
import logging
import os
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen
from zlib import error as ZlibError

from trainkeel.errors import UserError
from trainkeel.io.atomic import atomic_file
from trainkeel.vision.sources.arrays import ArrayStore, open_npz_images
from trainkeel.vision.sources.idx import open_idx_folder

logger = logging.getLogger(__name__)

CLASSES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
DEBIAN = Path("/usr/share/datasets/fashion-mnist")  # Where the package dataset-fashion-mnist puts it.
URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
# The SHA-256 is that of the unpacked content, so that a repacked copy such as Debian's passes too.
FILES = {
    "train-images-idx3-ubyte.gz": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte.gz": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte.gz": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte.gz": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
MAX_BYTES = 2**26  # The largest file unpacks to 47 MB.


def open_sample() -> ArrayStore:
    """Open the 4,000 training and 1,000 test images that ship with this package."""
    return open_npz_images(Path(__file__).with_name("sample.npz"), 1, "sample")


def open_fashion_mnist() -> ArrayStore:
    """Open Debian's copy if it is installed, and else download the files into the user's cache."""
    folder = DEBIAN
    if not all((folder / name).is_file() for name in FILES):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trainkeel" / "fashion-mnist"
        for name, checksum in FILES.items():
            _fetch(folder / name, checksum)
    train = open_idx_folder(folder, 1)
    for split, store in (("train", train), ("test", train.test)):
        assert store is not None and store.labels is not None
        store.name = f"fashion-mnist:{split}"
        store.labels = store.labels._replace(classes=CLASSES)
    return train


def _fetch(path: Path, checksum: str) -> None:
    """Download one of the files, unless `path` holds it already."""
    if path.is_file() and _checksum(path.read_bytes()) == checksum:
        return
    url = f"{URL}/{path.name}"
    advice = f"install Debian's dataset-fashion-mnist, put the four files in {path.parent}, or use data.source=sample"
    logger.info("downloading %s to %s", url, path.parent)
    try:
        with urlopen(url, timeout=30) as response:
            content = response.read(MAX_BYTES)
        if _checksum(content) != checksum:
            raise UserError(f"fashion-mnist: {url} has the wrong checksum; {advice}")
        with atomic_file(path) as file:
            file.write(content)
    except (OSError, HTTPException) as error:
        raise UserError(f"fashion-mnist: cannot download {url} ({error}); {advice}") from error


def _checksum(packed: bytes) -> str | None:
    """Return the SHA-256 of a gzip file's content, or None if it is damaged."""
    try:
        return hashlib.sha256(gzip.GzipFile(fileobj=io.BytesIO(packed)).read(MAX_BYTES)).hexdigest()
    except (OSError, EOFError, ZlibError):
        return None
