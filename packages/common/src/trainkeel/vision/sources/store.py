"""What every kind of source provides: its images as they are stored, by index."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from trainkeel.vision.formats.header import Header

T = TypeVar("T")


class Labels(NamedTuple):
    ids: np.ndarray  # int64 [n]
    classes: tuple[str, ...]


@dataclass
class Group:
    """The images of a source that share a header."""

    first: int
    count: int = 0


Survey = dict[Header, Group]


class Store(ABC):
    name: str
    labels: Labels | None = None
    test: "Store | None" = None  # The source's own test split.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int, needed: int | None = None) -> np.ndarray:
        """The stored values [H, W, C]. The caller will shrink the image to `needed` pixels a side."""

    @abstractmethod
    def survey(self) -> Survey:
        """The kinds of image that there are. An unreadable header is an error here."""

    @abstractmethod
    def identity(self, rows: np.ndarray) -> Iterator[bytes]:
        """Bytes that change when these images do, and not when the source is moved."""

    def content(self, rows: np.ndarray) -> Iterator[bytes]:
        """Bytes of these images that `identity` does not cover. That stays as it is, since runs have stored it."""
        return iter(())

    def earlier_reading(self) -> "Store | None":
        """Return the source as version 0.1 read it, if that may differ, so that a run from then can continue."""
        return None

    def item_name(self, index: int) -> str:
        return f"{self.name}[{index}]"

    def where(self, index: int) -> str:
        """The image's name in a message."""
        return self.item_name(index)

    def lots(self) -> np.ndarray:
        """For each image a number in [0, 1) that depends on nothing but its name; low ones are held out."""
        return uniform(np.arange(len(self)), 1)[:, 0]

    def map(self, function: Callable[[int], T], rows: Sequence[int] | np.ndarray) -> Iterator[T]:
        """`function` of each row, in order. It runs in threads, since decoders release the interpreter's lock."""
        threads = min(8, usable_cores())
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(rows), 32 * threads):  # In parts, so that memory stays flat.
                yield from pool.map(function, map(int, rows[start : start + 32 * threads]))


def group_headers(headers: Iterable[tuple[int, Header]]) -> Survey:
    survey: Survey = {}
    for index, header in headers:
        survey.setdefault(header, Group(index)).count += 1
    return survey


def spread(rows: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of `rows`, evenly spaced."""
    return rows if len(rows) <= count else rows[np.arange(count) * len(rows) // count]


def uniform(seeds: np.ndarray, count: int) -> np.ndarray:
    """`count` numbers in [0, 1) per seed, [B, count]. SplitMix64: vectorised, and the same in every numpy version."""
    steps = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = np.asarray(seeds, np.uint64)[:, None] + steps
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray((state >> np.uint64(11)) / 2.0**53)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
