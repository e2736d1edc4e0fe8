"""Encoded designs, kept in a run folder so that no step needs the VAE or the text encoders."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.torch import save_file

from layered_flux.models.inputs import Example
from trainkeel.checkpoints import find_damage, write_atomic_folder
from trainkeel.io import clear_temporaries
from trainkeel.logs import Progress
from trainkeel.ranks import Ranks

VERSION = 1
SHARD_BYTES, SHARD_DESIGNS = 2**28, 1024


class ExampleCache:
    """Encoded designs in memory-mapped safetensors shards, which are reused as long as they pass verification.

    Args:
        folder: The cache's folder.
        key: Plain values that identify everything the examples depend on. Another key rebuilds the cache.
        count: The number of examples.
        encode: Yields the examples at the given indices.
        ranks: The processes, each of which encodes a share.

    Attributes:
        lengths: The number of tokens in each example.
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
            indices = range(ranks.rank, count, ranks.size)
            _write_shards(new, indices, encode(indices), ranks.is_main)

        if not ranks.on_main(usable):
            write_atomic_folder(folder, "layered-flux-cache", fill, ranks)
        self.lengths, self._shard_of = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self._shards: list[Any] = [safe_open(path, "pt") for path in sorted(folder.glob("*.safetensors"))]
        for number, shard in enumerate(self._shards):
            metadata = json.loads(shard.metadata()["about"])
            self.lengths[metadata["indices"]] = metadata["lengths"]
            self._shard_of[metadata["indices"]] = number
            self._names: list[str] = metadata["names"]

    def __getitem__(self, index: int) -> Example:
        shard = self._shards[self._shard_of[index]]
        return {name: shard.get_tensor(f"{index}.{name}") for name in self._names}


def _write_shards(folder: Path, indices: Sequence[int], examples: Iterator[Example], show: bool) -> None:
    pending: dict[int, Example] = {}
    size = 0
    with Progress("encoding", len(indices), unit="designs", show=show) as progress:
        for done, (index, example) in enumerate(zip(indices, examples, strict=True), 1):
            pending[index] = example
            size += sum(tensor.nbytes for tensor in example.values())
            if size >= SHARD_BYTES or len(pending) == SHARD_DESIGNS or done == len(indices):
                lengths = [len(x["ids"]) for x in pending.values()]
                metadata = {"indices": list(pending), "lengths": lengths, "names": list(example)}
                # Designs with the same prompt share their text tensors, which safetensors refuses, so copy them.
                tensors = {f"{i}.{name}": x[name].contiguous().clone() for i, x in pending.items() for name in x}
                save_file(tensors, folder / f"{index:09d}.safetensors", {"about": json.dumps(metadata)})
                pending, size = {}, 0
            progress.update(done)
