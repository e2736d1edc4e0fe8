"""Arrays of latents as training data."""

import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.commands import PYTHON_OBJECT
from trainkeel.errors import UserError
from trainkeel.io import open_npz, refuse_url
from trainkeel.seeding import held_out_mask
from trainkeel.vision.formats import plain_array
from trainkeel.vision.sources import Mapped, map_member, map_npy, uniform

SUFFIXES = (".npy", ".npz")
KEYS = ("latents", "z", "arr_0")  # The names under which an .npz with several arrays may hold the latents.
CHUNK_VALUES = 2**22  # An array is checked and hashed this many values at a time.


@dataclass(frozen=True, eq=False)
class LatentSet:
    """A dataset that consists of some `rows` of an array [N, C, ...]."""

    name: str
    data: np.ndarray | Mapped
    rows: np.ndarray
    fingerprint: str = ""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape[1:]) or (1,)

    def load_batch(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> dict[str, np.ndarray]:
        array = self.data.array if isinstance(self.data, Mapped) else self.data
        with np.errstate(over="ignore"):  # `open_latents` refuses values that overflow, and names their row.
            return {"latents": np.ascontiguousarray(array[self.rows[indices]], np.float32).reshape(-1, *self.shape)}


def open_latents(source: Any, key: str, what: str = "latents", members: Sequence[str] = KEYS) -> LatentSet:
    """Open all rows of an .npy or .npz file, an array or a tensor, and check their values.

    Errors name the config's `key`, and call the rows `what`. An .npz of several arrays has them as one of `members`.
    """
    if isinstance(source, str) and source == PYTHON_OBJECT:
        raise UserError(f"the {what} were given as a Python object; pass them again, or set {key}")
    if isinstance(source, str | os.PathLike):
        name, data = os.fspath(source), _read(Path(refuse_url(source)).expanduser(), key, members)
    else:
        name, data = f"the {what}", plain_array(source, f"the {what}")
    if data.dtype.kind not in "fiub" or not data.shape or 0 in data.shape:
        raise UserError(f"{name}: expected real numbers [N, C, ...], got {data.dtype} {list(data.shape)}")
    whole = LatentSet(name, data, np.arange(data.shape[0]))
    digest = hashlib.sha256(str(whole.shape).encode())
    step = max(1, CHUNK_VALUES // math.prod(whole.shape))
    for start in range(0, len(whole), step):
        chunk = whole.load_batch(whole.rows[start : start + step])["latents"]
        finite = np.isfinite(chunk).reshape(len(chunk), -1).all(1)
        if not finite.all():
            where = f"{name}, row {start + finite.argmin()}"
            raise UserError(f"{where}: NaN or infinity, or too large for float32; replace it or remove the row")
        digest.update(chunk.tobytes())
    _refuse_lost_channels(name, data.array if isinstance(data, Mapped) else data)
    return LatentSet(name, data, whole.rows, digest.hexdigest()[:32])


def _refuse_lost_channels(name: str, array: np.ndarray) -> None:
    """Refuse a channel that varies but would be constant in float32, the dtype in which latents are modelled."""
    if np.can_cast(array.dtype, np.float32):
        return
    others = (0, *range(2, array.ndim))
    low, high = np.atleast_1d(array.min(others)), np.atleast_1d(array.max(others))
    lost = np.flatnonzero((low < high) & (low.astype(np.float32) == high.astype(np.float32)))
    if len(lost):
        raise UserError(f"{name}: channel {lost[0]} varies too little for float32; subtract its mean and rescale it")


def split_latents(source: Any, eval_source: Any, fraction: float) -> tuple[LatentSet, LatentSet]:
    """Return the training and the held-out latents. The latter are `eval_source`, or else `fraction` of the rows."""
    whole = open_latents(source, "latents.source")
    if len(whole) < 2:
        raise UserError(f"{whole.name} holds one latent; a prior needs at least 2")
    if eval_source is not None:
        return whole, require_latent_shape(open_latents(eval_source, "latents.eval_source"), whole.shape)
    if fraction == 0:
        return whole, LatentSet("train", whole.data, whole.rows)
    held = held_out_mask(uniform(whole.rows, 1)[:, 0], fraction)
    train = LatentSet(whole.name, whole.data, whole.rows[~held], whole.fingerprint)
    return train, LatentSet(f"{whole.name} (held-out {100 * fraction:g}%)", whole.data, whole.rows[held], str(fraction))


def require_latent_shape(latents: LatentSet, shape: tuple[int, ...]) -> LatentSet:
    if latents.shape != shape:
        raise UserError(f"{latents.name} holds latents of the shape {list(latents.shape)}, not {list(shape)}")
    return latents


def _read(path: Path, key: str, members: Sequence[str]) -> np.ndarray | Mapped:
    if not path.is_file() or path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{key}={path}: {'expected an .npy or .npz file' if path.exists() else 'no such file'}")
    if path.suffix.lower() == ".npy":
        return map_npy(path)
    with open_npz(path) as npz:
        name = npz.first_of(list(npz.members) if len(npz.members) == 1 else members)
        if name is None:
            raise npz.lacks(members)
        return map_member(npz, name)
