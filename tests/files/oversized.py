"""Small files that describe far too much. As a program, it reads each in a process with little memory and time."""

import gzip
import io
import json
import os
import resource
import struct
import sys
import zipfile
import zlib
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image
from psd_tools import PSDImage

from layered_flux import read_design
from layered_flux.decomposition.requests import read_boxes
from lsgm_utils.data.latents import open_latents
from mdn_jax.config import DataConfig
from mdn_jax.data.sources import read_source
from tokenizer_train import read_tokens
from tokenizer_train.original.translation import yaml_files
from trainkeel import UserError, load_config, write_report
from trainkeel.vision import open_images
from trainkeel.vision.fidelity.statistics import read_statistics

SPARE_BYTES, CPU_SECONDS = 2**30, 5
VALUES, UNPACKED = "limit of 20,000 values", "unpacks to more than the limit of 8,589,934,592 bytes"


@dataclass(frozen=True)
class Config:
    k: dict[str, Any] = field(default_factory=dict)


def text(content, path):
    path.write_text(content)


def sparse(size, path):
    with path.open("wb") as file:
        file.truncate(size)


def chain(line, count=30):
    """A config in which each key is made from the one before, which stands for @."""
    lines = (f"  a{i + 1}: {line.replace('@', f'a{i}').replace('%', f'a{i + 1}')}\n" for i in range(count))
    return partial(text, "k:\n  a0: &a0 x\n" + "".join(lines))


def deflated(path, name, head, mebibytes, declared=None, others=()):
    """A zip archive whose member really inflates to `head` and so many MiB of zeros."""
    packer = zlib.compressobj(wbits=-15)
    start, block = (packer.compress(data) + packer.flush(zlib.Z_FULL_FLUSH) for data in (head, bytes(2**20)))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(name, start + block * mebibytes + packer.flush())
        info = archive.getinfo(name)
        info.compress_type, info.file_size = zipfile.ZIP_DEFLATED, declared or len(head) + mebibytes * 2**20
        for other in others:
            archive.writestr(*other)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npz(key, shape, path, **others):
    np.lib.format.write_array_header_1_0(head := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": shape})
    deflated(path, f"{key}.npy", head.getvalue(), 9 * 1024, others=[(f"{k}.npy", npy(x)) for k, x in others.items()])


def png(side):
    """One pixel, under the header of a large square."""
    Image.new("RGBA", (1, 1)).save(file := io.BytesIO(), "PNG")
    raw = file.getvalue()
    header = b"IHDR" + struct.pack(">II", side, side) + raw[24:29]
    return raw[:12] + header + struct.pack(">I", zlib.crc32(header)) + raw[33:]


def tiff(shape, path):
    tifffile.imwrite(path, shape=shape, dtype=np.uint16, photometric="minisblack", bigtiff=True)  # A sparse file.


def ora(layers, side, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        stack = '<layer src="a.png"/>' * layers
        archive.writestr("stack.xml", f'<image w="8000" h="8000"><stack>{stack}</stack></image>')
        archive.writestr("a.png", png(side))


def psd(path):
    document = PSDImage.new("RGB", (8, 8))
    record = document.create_pixel_layer(Image.new("RGB", (8, 8)))._record
    document.save(path)
    box = partial(struct.pack, ">4iH", 0, 0)
    count = len(record.channel_info)
    path.write_bytes(path.read_bytes().replace(box(8, 8, count), box(29_000, 29_000, count)))


def sample(path):
    path.mkdir()
    for name in ("whole_image.png", "base_image.png", "a.png"):
        Image.new("1", (2000, 2000)).save(path / name)
    layers = [{"box": [0, 0, 2000, 2000], "image_path": "a.png"}] * 1000
    (path / "metadata.json").write_text(json.dumps({"layers": layers}))


def run_folder(path):
    path.mkdir()
    (path / "metrics.jsonl").touch()
    chain("&% {a: *@, b: *@}")(path / "config.yaml")


def labelled(path):
    path.mkdir()
    (path / "a.png").write_bytes(png(1))
    sparse(2**31, path / "dataset.json")


config, table = partial(load_config, Config), lambda path: read_source(str(path), DataConfig())
# By file name: how it is written, how it is read, and a part of the refusal.
CASES = {
    "large.yaml": (partial(sparse, 2**31), config, "limit of 262,144 bytes"),
    "nested.yaml": (partial(text, "k: " + "{a: " * 40 + "}" * 40), config, "32 levels"),
    "dotted.yaml": (partial(text, "? k" + ".a" * 5000 + "\n: 1"), config, "32 levels"),
    "aliases.yaml": (chain("&% [*@, *@]"), config, "limit of 10,000 values"),
    "long aliases.yaml": (partial(text, f"k: {{a: &a {'x' * 200_000}, b: [{'*a,' * 9000}]}}"), config, "10,000 values"),
    "texts.yaml": (chain("${k.@}${k.@}"), config, VALUES),
    "long texts.yaml": (partial(text, f"k:\n  a: {'x' * 200_000}\n  b: {'${k.a}' * 30}"), config, VALUES),
    "sections.yaml": (chain("{a: '${k.@}', b: '${..@}'}"), config, VALUES),
    "selected.yaml": (chain("{a: '${oc.select:k.@}', b: '${oc.select:k.@}'}"), config, "oc.select"),
    "computed.yaml": (partial(text, "k:\n  a: " + "${k." * 3000 + "b" + "}" * 3000), config, "32 opening brackets"),
    "original.yaml": (chain("['${k.@}', '${k[@]}']"), lambda p: yaml_files.load_config([f"--config={p}"]), VALUES),
    "run": (run_folder, write_report, "limit of 10,000 values"),
    "wide.png": (lambda path: path.write_bytes(png(60_000)), open_images, "limit of 134,217,728 pixels"),
    "wide.tif": (partial(tiff, (30_000, 30_000)), open_images, "limit of 134,217,728"),
    "stack.tif": (partial(tiff, (80, 8000, 8000)), open_images, "limit of 8,589,934,592 bytes"),
    "a-idx3-ubyte.gz": (
        lambda p: p.write_bytes(gzip.compress(b"\0\0\x08\x03" + b"\0\0\x10\0" * 3)),
        open_images,
        UNPACKED,
    ),
    "images.npz": (partial(npz, "images", (9 * 1024, 1024, 1024)), open_images, UNPACKED),
    "latents.npz": (partial(npz, "z", (9 * 2**20, 1024)), partial(open_latents, key="k"), UNPACKED),
    "simulations.npz": (partial(npz, "x", (9 * 2**20, 1024), theta=[1.0]), table, UNPACKED),
    "statistics.npz": (partial(npz, "sigma", (98_304, 98_304), mu=[1.0]), lambda p: read_statistics(p, "x"), UNPACKED),
    "token row.npz": (partial(npz, "data", (1, 9 * 2**30)), partial(read_tokens, length=1), UNPACKED),
    "token about.npz": (partial(npz, "about", (9 * 2**30,), data=[[1, 1]]), partial(read_tokens, length=1), UNPACKED),
    "header.npz": (lambda p: deflated(p, "x.npy", b"\x93NUMPY\2\0\0\0\0\x7f", 2048), open_images, "limit of 10,000"),
    "false size.zip": (lambda p: deflated(p, "dataset.json", b"{", 2048, 9, [("a.png", png(1))]), open_images, "CRC"),
    "labels": (labelled, open_images, "limit of 268,435,456 bytes"),
    "table.csv": (partial(sparse, 2**31), table, "limit of 268,435,456 bytes"),
    "boxes.json": (partial(text, json.dumps([[0, 0, 1, 1]] * 1001)), read_boxes, "limit of 1,000 boxes"),
    "many.ora": (partial(ora, 100_000, 8000), read_design, "limit of 1,000 layers"),
    "heavy.ora": (partial(ora, 900, 8000), read_design, "limit of 2,147,483,648 pixels together"),
    "false size.ora": (lambda path: deflated(path, "stack.xml", b"<", 2048, 9), read_design, "CRC"),
    "layer.psd": (psd, read_design, "is 29000×29000; the limits are"),
    "sample": (sample, read_design, "limit of 2,147,483,648 pixels together"),
}


def report(path, read):
    """In a forked process, whose CPU time starts at zero. Running out of either resource gives no refusal."""
    memory = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    try:
        read(path)
    except Exception as error:
        print(json.dumps([path.name, isinstance(error, UserError), str(error)[:1000]]), flush=True)
    finally:
        os._exit(0)


if __name__ == "__main__":
    for name, (write, read, _) in CASES.items():
        write(path := Path(sys.argv[1], name))
        if not (child := os.fork()):
            report(path, read)
        os.waitpid(child, 0)
