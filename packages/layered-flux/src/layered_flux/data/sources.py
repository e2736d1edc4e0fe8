"""From the `data` keys to designs for training and for scoring."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from layered_flux.config import TrainConfig
from layered_flux.formats.digests import digest_of, held_out
from layered_flux.formats.files import DesignFiles
from layered_flux.designs.design import Design
from layered_flux.synthesis.generator import DesignGenerator
from trainkeel.commands import PYTHON_OBJECT, call_factory, is_factory
from trainkeel.errors import UserError

GENERATED_FOR_EVAL = 200


class Designs(Protocol):
    name: str

    @property
    def fingerprint(self) -> str: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Design: ...


class OwnDesigns:
    """Some of a user's sequence of `Design`s."""

    def __init__(self, designs: Any, name: str, indices: Sequence[int] | None = None) -> None:
        if not (hasattr(designs, "__len__") and hasattr(designs, "__getitem__") and len(designs)):
            raise UserError(f"{name}: expected a sequence of layered_flux.Design that is not empty")
        self.designs, self.name, self.indices = designs, name, range(len(designs)) if indices is None else indices

    def split(self, fraction: float) -> tuple["OwnDesigns", "OwnDesigns"]:
        held = held_out([str(index) for index in self.indices], fraction)
        if not any(held):
            return self, OwnDesigns(self.designs, f"{self.name}, not held out")
        train, rest = ([index for index in self.indices if held[index] == side] for side in (False, True))
        return OwnDesigns(self.designs, self.name, train), OwnDesigns(self.designs, f"{self.name}, held out", rest)

    @property
    def fingerprint(self) -> str:
        some = (self[index] for index in spread(len(self), 8))
        return digest_of(len(self), [(digest_of(x.image.tobytes()), x.boxes, x.caption) for x in some])

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Design:
        design = self.designs[self.indices[index]]
        if not isinstance(design, Design):
            raise UserError(f"{self.name}: item {self.indices[index]} is a {type(design).__name__}, not a Design")
        return design


def open_designs(source: object, key: str, kwargs: dict[str, Any] | None = None) -> DesignFiles | OwnDesigns:
    if source == PYTHON_OBJECT:
        raise UserError(f"{key} was a Python object; pass it again, or name other data")
    if isinstance(source, str) and is_factory(source):
        return OwnDesigns(call_factory(source, kwargs or {}, key), source)
    if kwargs:
        raise UserError(f"data.source_kwargs is set, but {key} is not a module:factory")
    if isinstance(source, str) or hasattr(source, "__fspath__"):
        return DesignFiles.below(str(source), key)
    return OwnDesigns(source, "data")


def open_data(config: TrainConfig, data: object = None, generated: int = GENERATED_FOR_EVAL) -> tuple[Designs, Designs]:
    """The designs to train on, and those to score, of which the generator makes `generated`."""
    keys = config.data
    source, fraction = keys.source if data is None else data, 0 if keys.eval_source else keys.eval_fraction
    both: tuple[Designs, Designs]
    if source is None:
        both = DesignGenerator(config.synth, config.model.size).split(fraction, generated)
    else:
        both = open_designs(source, "data.source", keys.source_kwargs).split(fraction)
    return both[0], open_designs(keys.eval_source, "data.eval_source") if keys.eval_source else both[1]


def spread(total: int, limit: int | None) -> list[int]:
    """At most `limit` of `total` indices, evenly spaced."""
    count = total if limit is None else min(total, limit)
    return [index * total // count for index in range(count)]


def read_ahead(designs: Designs, indices: Sequence[int], workers: int) -> Iterator[Design]:
    """In order. Threads do the reading, since decoders release the interpreter's lock."""
    if not workers:
        yield from map(designs.__getitem__, indices)
        return
    with ThreadPoolExecutor(workers) as pool:
        for start in range(0, len(indices), 2 * workers):  # In parts, so that memory stays flat.
            yield from pool.map(designs.__getitem__, indices[start : start + 2 * workers])
