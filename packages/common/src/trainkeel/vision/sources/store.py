"""The interface of an image source, and helpers for choosing its rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from trainkeel.seeding import mix_bits
from trainkeel.training.workers import usable_cores
from trainkeel.vision.formats.header import Header

T = TypeVar("T")


class Labels(NamedTuple):
    """The class of each image, and the names of the classes."""

    ids: np.ndarray  # int64 [n]
    classes: tuple[str, ...]


@dataclass
class Group:
    """The images of a source that share a header."""

    first: int  # The index of the first one, which messages name as an example.
    count: int = 0


Survey = dict[Header, Group]  # The kinds of image that a source holds.


class Store(ABC):
    """The images of one source as they are stored, by index. A subclass implements the four abstract methods.

    A store is pickled for the loader's worker processes.

    Attributes:
        name: What scores and messages call the source.
        labels: The images' classes, or None.
        test: The source's own test split, or None.
    """

    name: str
    labels: Labels | None = None
    test: "Store | None" = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int, needed: int | None = None) -> np.ndarray:
        """Return the stored values [H, W, C].

        The caller will shrink the image to `needed` pixels a side, so a store may decode it at a lower resolution.
        """

    @abstractmethod
    def survey(self) -> Survey:
        """Group the images by their headers. An unreadable header raises a `UserError` here, before training."""

    @abstractmethod
    def identity(self, rows: np.ndarray) -> Iterator[bytes]:
        """Yield bytes that change when these images change, but not when the source is moved."""

    def content(self, rows: np.ndarray) -> Iterator[bytes]:
        """Yield bytes of these images that `identity` leaves out. Runs have stored that, so it cannot be extended."""
        return iter(())

    def earlier_reading(self) -> "Store | None":
        """Return the source as version 0.1 read it, if that may differ, so that a run from then can continue."""
        return None

    def item_name(self, index: int) -> str:
        """Return the image's name within the source."""
        return f"{self.name}[{index}]"

    def where(self, index: int) -> str:
        """Return the image's full name for a message."""
        return self.item_name(index)

    def lots(self) -> np.ndarray:
        """Return a number in [0, 1) for each image that depends only on its name. The low ones are held out."""
        return uniform(np.arange(len(self)), 1)[:, 0]

    def map(self, function: Callable[[int], T], rows: Sequence[int] | np.ndarray) -> Iterator[T]:
        """Yield `function` of each row, in order. It runs in threads, since decoders release the GIL."""
        threads = min(8, usable_cores())
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(rows), 32 * threads):  # Mapping all rows at once would keep all results.
                yield from pool.map(function, map(int, rows[start : start + 32 * threads]))


def group_headers(headers: Iterable[tuple[int, Header]]) -> Survey:
    """Build a survey from pairs of an image's index and its header."""
    survey: Survey = {}
    for index, header in headers:
        survey.setdefault(header, Group(index)).count += 1
    return survey


def spread(rows: np.ndarray, count: int) -> np.ndarray:
    """Return at most `count` of `rows`, evenly spaced."""
    return rows if len(rows) <= count else rows[np.arange(count) * len(rows) // count]


def uniform(seeds: np.ndarray, count: int) -> np.ndarray:
    """Return `count` random numbers in [0, 1) for each seed, [B, count].

    The generator is SplitMix64, which is vectorised over seeds and gives the same numbers in every version of NumPy.
    """
    steps = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = mix_bits(np.asarray(seeds, np.uint64)[:, None] + steps)
    return np.asarray((state >> np.uint64(11)) / 2.0**53)
