"""Reading a data set once, in order, with the ranks sharing the work."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from tokenizer_train.config import StageConfig
from trainkeel.torch import Batches, Runtime
from trainkeel.vision import ImageSet
from trainkeel.vision.data import workers_for


@dataclass(frozen=True)
class Loader:
    """How data is batched for evaluation and tokenizing. `batch_size` is that of one rank."""

    runtime: Runtime
    batch_size: int
    workers: int = 0

    @classmethod
    def of(cls, config: StageConfig, runtime: Runtime, images: ImageSet | None = None) -> Self:
        """Make the loader that a config asks for. Without `images`, it has no worker processes."""
        return cls(runtime, config.eval.batch_size, workers_for(images, config.data.workers) if images else 0)

    def batches(self, data: Any) -> Iterator[dict[str, Tensor]]:
        """Yield this rank's batches, on its device."""
        runtime = self.runtime
        size = self.batch_size * runtime.size
        return Batches(data, size, workers=self.workers, device=runtime.device, ranks=runtime).in_order()
