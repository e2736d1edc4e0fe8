"""Communication between the processes that train together."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from trainkeel.errors import RunError, UserError
from trainkeel.signals import Interrupted, wants_interruption

T = TypeVar("T")


class Ranks:
    """The processes of a run. This base class is a single process, and a framework subclasses it for several.

    With several processes, every rank must make the same calls in the same order.

    Attributes:
        rank: This process's number, from 0.
        size: The number of processes.
        sharded: Whether each process holds only a shard of the large tensors.
    """

    rank = 0
    size = 1
    sharded = False

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which writes the files."""
        return self.rank == 0

    def activated(self) -> AbstractContextManager[None]:
        """Apply the framework's process-wide settings inside a block. `Run`, and so `fit`, does this for you.

        Returns:
            A context manager. That of this base class does nothing.
        """
        return nullcontext()

    def gather(self, value: T) -> list[T]:
        """Exchange a value between all ranks.

        Args:
            value: This rank's value. It must be picklable.

        Returns:
            The values of all ranks, in the order of the ranks.
        """
        return [value]

    def on_all(self, action: Callable[[], T]) -> list[T]:
        """Run an action on every rank. If it fails on one rank, it raises on all of them.

        Args:
            action: A function without arguments.

        Returns:
            The results of all ranks, in the order of the ranks.
        """
        try:
            result = action()
        except Exception as error:
            self.gather(error if isinstance(error, UserError) else RunError(f"rank {self.rank}: {error}"))
            raise
        # After a signal all ranks leave an evaluation together. If one left alone, the others would wait for it.
        results: list[Any] = self.gather(Interrupted() if self.size > 1 and wants_interruption() else result)
        for kind in (UserError | RunError, Interrupted):
            for other in results:
                if isinstance(other, kind):
                    raise other
        return results

    def on_main(self, action: Callable[[], T]) -> T:
        """Run an action on rank 0 while the other ranks wait. If it fails, it raises on all of them.

        Args:
            action: A function without arguments.

        Returns:
            Its result, on every rank.
        """
        return self.on_all(action if self.is_main else lambda: None)[0]  # type: ignore[return-value]

    def stream_to_main(self, items: Iterator[T], write: Callable[[Iterator[T]], object]) -> None:
        """Write items on rank 0 that all ranks must help to produce.

        Args:
            items: An iterator that every rank has to advance.
            write: Consumes the items. Only rank 0 calls it.
        """
        if self.is_main:
            write(items)
        for _ in items:
            pass
        self.gather(None)

    def share(self, batch_size: int, key: str = "batch_size", parts: int = 1) -> int:
        """Divide a global batch between the ranks.

        Args:
            batch_size: The global batch size.
            key: The config key that the error message names.
            parts: The number of gradient accumulation steps, which must divide each rank's share.

        Returns:
            The number of examples for this rank.

        Raises:
            UserError: If the batch does not divide evenly.
        """
        unit = self.size * parts
        if batch_size % unit:
            below = batch_size // unit * unit
            fits = f"{below} or {below + unit}" if below else f"{unit}"
            pieces = f" × {parts} accumulation steps" if parts > 1 else ""
            raise UserError(f"{key}={batch_size} does not divide over {self.size} processes{pieces}; use {fits}")
        return batch_size // self.size
