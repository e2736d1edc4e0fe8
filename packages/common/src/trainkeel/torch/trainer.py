"""The base class of torch trainers that learn from the shuffled batches of one dataset."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainkeel.torch.batches import Batches
from trainkeel.torch.runtime import Runtime
from trainkeel.training.loop import Trainer


class BatchTrainer(Trainer):
    """Owns a trainer's batches, and reports in the run's results what `run.init_from` could not load.

    Args:
        runtime: The device and the ranks.
        batch_size: The number of examples in a step, over all ranks.
        accumulation: The number of chunks into which each rank splits its examples.
        seed: The seed of the order of the examples.

    Attributes:
        batches: The training batches, once `open_batches` has been called.
        rank_batch_size: The number of examples in a step on this rank.
        micro_batch_size: The number of examples in one forward pass.
        initialised_anew: For each network, what `start_from` has returned. A subclass fills it.
    """

    batches: Batches

    def __init__(self, runtime: Runtime, batch_size: int, accumulation: int, seed: int) -> None:
        self.ranks = self.runtime = runtime
        self.rank_batch_size = runtime.share(batch_size, parts=accumulation)
        self.micro_batch_size = self.rank_batch_size // accumulation
        self.initialised_anew: dict[str, list[str]] = {}
        self._batch_size, self._seed = batch_size, seed

    def open_batches(self, dataset: Any, workers: int = 0) -> None:
        """Make `batches` serve this dataset."""
        self.batches = Batches(
            dataset, self._batch_size, seed=self._seed, workers=workers, device=self.runtime.device, ranks=self.runtime
        )

    def results(self, folder: Path | None) -> Mapping[str, Any]:
        return {"initialised_anew": self.initialised_anew} if self.initialised_anew else {}

    def close(self) -> None:
        if hasattr(self, "batches"):
            self.batches.close()
