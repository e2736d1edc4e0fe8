"""Encoded designs, kept in a run folder so that no step needs the VAE or the text encoders."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from layered_flux.models.inputs import Example
from trainkeel.checkpoints import find_damage, write_sealed
from trainkeel.io import clear_temporaries
from trainkeel.logs import Progress
from trainkeel.ranks import Ranks

VERSION = 1
SHARD_BYTES, SHARD_DESIGNS = 2**28, 1024


class ExampleCache:
    """Safetensors shards, which are mapped and not read into memory. They are reused while they verify.

    Args:
        key: Plain values that stand for all that decides the examples.
        encode: Gives the examples of some indices. Each rank encodes a share.

    Attributes:
        lengths: Each example's tokens.
    """

    def __init__(
        self, folder: Path, key: object, count: int, encode: Callable[[Sequence[int]], Iterator[Example]], ranks: Ranks
    ) -> None:
        text = json.dumps({"version": VERSION, "key": key})

        def usable() -> bool:
            clear_temporaries(folder.parent)
            marked = (folder / "key.json").is_file() and (folder / "key.json").read_bytes() == text.encode()
            return marked and find_damage(folder) is None

        def fill(new: Path) -> None:
            if ranks.is_main:
                (new / "key.json").write_text(text)
            mine = range(ranks.rank, count, ranks.size)
            _write_shards(new, mine, encode(mine), ranks.is_main)

        if not ranks.on_main(usable):
            write_sealed(folder, "layered-flux-cache", fill, ranks)
        self.lengths, self._shard_of = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self._shards: list[Any] = [safe_open(path, "pt") for path in sorted(folder.glob("*.safetensors"))]
        for number, shard in enumerate(self._shards):
            about = json.loads(shard.metadata()["about"])
            self.lengths[about["indices"]], self._shard_of[about["indices"]] = about["lengths"], number
            self._names: list[str] = about["names"]

    def __getitem__(self, index: int) -> Example:
        shard = self._shards[self._shard_of[index]]
        return {name: shard.get_tensor(f"{index}.{name}") for name in self._names}


def _write_shards(folder: Path, indices: Sequence[int], examples: Iterator[Example], show: bool) -> None:
    held: dict[int, Example] = {}
    size = 0
    with Progress("encoding", len(indices), unit="designs", show=show) as progress:
        for done, (index, example) in enumerate(zip(indices, examples, strict=True), 1):
            held[index], size = example, size + sum(x.nbytes for x in example.values())
            if size >= SHARD_BYTES or len(held) == SHARD_DESIGNS or done == len(indices):
                about = {
                    "indices": list(held),
                    "lengths": [len(x["ids"]) for x in held.values()],
                    "names": list(example),
                }
                save_file(_tensors(held), folder / f"{index:09d}.safetensors", {"about": json.dumps(about)})
                held, size = {}, 0
            progress.update(done)


def _tensors(examples: dict[int, Example]) -> dict[str, Tensor]:
    # Copies, since designs with the same prompt share their text, and safetensors refuses that.
    return {f"{i}.{name}": x.contiguous().clone() for i, example in examples.items() for name, x in example.items()}
