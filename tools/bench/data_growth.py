"""Memory and time of the data readers at the usual size and at ten times that."""

import io
import json
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from trainkeel import Ranks, batch_at

if TYPE_CHECKING:
    from tools.bench.harness import Row

SIDE, CLASSES, SHARD = 256, 10, 1000  # At this side, 1,366 images fill the cache of decoded ones.
LENGTH, CODES = 256, 4096
IMAGE_BATCH, TOKEN_BATCH = 32, 256
Opener = Callable[[Path], Any]


def data_growth() -> "list[Row]":
    """Open each source and load one shuffled epoch, in a new process. Linux only."""
    rows = []
    for kind, (usual, write, _) in KINDS.items():
        for count in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder), count)
                command = [sys.executable, "-m", __spec__.name, kind, folder]
                found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            total = found["open, CPU s"] + found["epoch, CPU s"]
            rows.append({"source": kind, "examples": count, **found, "CPU µs per example": round(1e6 * total / count)})
    return rows


def _jpeg() -> bytes:
    coarse = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8))
    coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def _write_folder(root: Path, count: int) -> None:
    jpeg = _jpeg()
    for index in range(count):
        (folder := root / f"class_{index % CLASSES}").mkdir(exist_ok=True)
        (folder / f"image_{index:08d}.jpg").write_bytes(jpeg)


def _write_shards(root: Path, count: int) -> None:
    jpeg = _jpeg()
    for start in range(0, count, SHARD):
        with tarfile.open(root / f"{start // SHARD:05d}.tar", "w") as tar:
            for index in range(start, start + SHARD):
                for suffix, content in (("jpg", jpeg), ("cls", b"%d" % (index % CLASSES))):
                    info = tarfile.TarInfo(f"{index:08d}.{suffix}")
                    info.size = len(content)
                    tar.addfile(info, io.BytesIO(content))


def _write_tokens(root: Path, count: int) -> None:
    from trainkeel.io.array_writer import write_npz

    chunk = np.random.default_rng(0).integers(CODES, size=(1000, LENGTH + 1), dtype=np.uint16)
    chunk[:, -1] %= CLASSES
    write_npz(root / "tokens.npz", "data", count, [chunk] * (count // len(chunk)), {}, compress=True)


def _images() -> tuple[Opener, int]:
    from trainkeel.vision import DataConfig, open_data

    Image.init()
    return lambda root: open_data(DataConfig(source=str(root), flip=True)).train, IMAGE_BATCH


def _tokens() -> tuple[Opener, int]:
    from tokenizer_train.data.token_files import TokenFile, TokenSet
    from tokenizer_train.models.layout import TokenLayout
    from trainkeel.checkpoints.cache import cached_rows

    def open_tokens(root: Path) -> TokenSet:
        """Check the rows and unpack them into the run folder, as train-prior does."""
        file, layout = TokenFile(root / "tokens.npz", LENGTH), TokenLayout(LENGTH, CODES)
        rows = cached_rows(root / "run/train", "", file.count, lambda: file.checked_chunks(layout, CLASSES), Ranks())
        return TokenSet("tokens", rows, LENGTH)

    return open_tokens, TOKEN_BATCH


# For each source: the usual number of examples, its writer, and a function that imports and returns its reader.
KINDS = {
    "image folder": (2000, _write_folder, _images),
    "tar shards": (2000, _write_shards, _images),
    "token file": (50_000, _write_tokens, _tokens),
}


def _measure(kind: str, root: Path) -> dict[str, float]:
    def megabytes(key: str) -> float:
        return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) * 1024 / 1e6

    open_source, batch_size = KINDS[kind][2]()
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak of the imports.
    before, began = megabytes("VmRSS"), time.process_time()
    examples = open_source(root)
    opened, count = time.process_time(), len(examples)
    for step in range(1, count // batch_size + 1):
        examples.load_batch(*batch_at(step, batch_size, count, seed=0))
    seconds = {"open, CPU s": round(opened - began, 2), "epoch, CPU s": round(time.process_time() - opened, 2)}
    return {"peak, MB": round(megabytes("VmHWM") - before), **seconds}


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], Path(sys.argv[2]))))
