"""Open the training designs and the held-out designs that the `data` keys name."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from layered_flux.config import TrainConfig
from layered_flux.designs.design import Design
from layered_flux.formats.digests import digest_of, split_by_hash
from layered_flux.formats.files import DesignFiles
from layered_flux.synthesis.generator import DesignGenerator
from trainkeel.commands import PYTHON_OBJECT, call_factory, is_factory
from trainkeel.errors import UserError

GENERATED_FOR_EVAL = 200


class Designs(Protocol):
    """A sequence of designs with a name for reports and a fingerprint that identifies its content."""

    name: str

    @property
    def fingerprint(self) -> str: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Design: ...


class UserDesigns:
    """A user's sequence of `Design`s, or the part of it at `indices`."""

    def __init__(self, designs: Any, name: str, indices: Sequence[int] | None = None) -> None:
        if not (hasattr(designs, "__len__") and hasattr(designs, "__getitem__") and len(designs)):
            raise UserError(f"{name}: expected a sequence of layered_flux.Design that is not empty")
        self.designs, self.name = designs, name
        self.indices = range(len(designs)) if indices is None else indices

    def split(self, fraction: float) -> tuple["UserDesigns", "UserDesigns"]:
        """Return the training designs and the held-out ones. If none is held out, both are the whole set."""
        train, held = split_by_hash(self.indices, map(str, self.indices), fraction)
        if not held:
            return self, UserDesigns(self.designs, f"{self.name}, not held out")
        return UserDesigns(self.designs, self.name, train), UserDesigns(self.designs, f"{self.name}, held out", held)

    @property
    def fingerprint(self) -> str:
        """A digest of the length and of eight evenly spaced designs."""
        some = (self[index] for index in spread(len(self), 8))
        return digest_of(len(self), [(digest_of(x.image.tobytes()), x.boxes, x.caption) for x in some])

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Design:
        design = self.designs[self.indices[index]]
        if not isinstance(design, Design):
            raise UserError(f"{self.name}: item {self.indices[index]} is a {type(design).__name__}, not a Design")
        return design


def open_designs(source: object, key: str, kwargs: dict[str, Any] | None = None) -> DesignFiles | UserDesigns:
    """Open a path, a `module:factory` or a sequence of designs. Messages name the config key `key`."""
    if source == PYTHON_OBJECT:
        raise UserError(f"{key} was a Python object; pass it again, or name other data")
    if isinstance(source, str) and is_factory(source):
        return UserDesigns(call_factory(source, kwargs or {}, key), source)
    if kwargs:
        raise UserError(f"data.source_kwargs is set, but {key} is not a module:factory")
    if isinstance(source, str) or hasattr(source, "__fspath__"):
        return DesignFiles.below(str(source), key)
    return UserDesigns(source, "data")


def open_data(config: TrainConfig, data: object = None, generated: int = GENERATED_FOR_EVAL) -> tuple[Designs, Designs]:
    """Return the training designs and the held-out ones. With the generator, `generated` designs are held out."""
    keys = config.data
    source = keys.source if data is None else data
    fraction = 0 if keys.eval_source else keys.eval_fraction
    train: Designs
    held: Designs
    if source is None:
        train, held = DesignGenerator(config.synth, config.model.size).split(fraction, generated)
    else:
        train, held = open_designs(source, "data.source", keys.source_kwargs).split(fraction)
    return train, open_designs(keys.eval_source, "data.eval_source") if keys.eval_source else held


def spread(total: int, limit: int | None) -> list[int]:
    """Return at most `limit` evenly spaced indices below `total`."""
    count = total if limit is None else min(total, limit)
    return [index * total // count for index in range(count)]


def read_ahead(designs: Designs, indices: Sequence[int], workers: int) -> Iterator[Design]:
    """Yield the designs at `indices` in order. Threads read them, because image decoders release the GIL."""
    if not workers:
        yield from map(designs.__getitem__, indices)
        return
    with ThreadPoolExecutor(workers) as pool:
        for start in range(0, len(indices), 2 * workers):  # A few at a time, to bound the memory.
            yield from pool.map(designs.__getitem__, indices[start : start + 2 * workers])
