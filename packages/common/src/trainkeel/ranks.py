"""The processes that train together."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from trainkeel.errors import RunError, UserError
from trainkeel.signals import Interrupted, wants_interruption

T = TypeVar("T")


class Ranks:
    """A single process. A framework subclasses it for several; every rank must then make the same calls."""

    rank = 0
    size = 1
    sharded = False  # Whether each holds only a share of the large tensors.

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def on_all(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank and gather the results. If it fails on one, it raises on all."""
        try:
            result = action()
        except Exception as error:
            self.gather(error if isinstance(error, UserError) else RunError(f"rank {self.rank}: {error}"))
            raise
        # One rank alone must not leave an evaluation for a signal: the others would wait for it.
        results: list[Any] = self.gather(Interrupted() if self.size > 1 and wants_interruption() else result)
        for kind in (UserError | RunError, Interrupted):
            for other in results:
                if isinstance(other, kind):
                    raise other
        return results

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 while the others wait, and give all of them its result or its error."""
        return self.on_all(action if self.is_main else lambda: None)[0]  # type: ignore[return-value]

    def stream_to_main(self, items: Iterator[T], write: Callable[[Iterator[T]], object]) -> None:
        """Let rank 0 `write` items that take all ranks to produce; the others only keep pace."""
        if self.is_main:
            write(items)
        for _ in items:
            pass
        self.gather(None)

    def share(self, batch_size: int, key: str = "batch_size", parts: int = 1) -> int:
        """This rank's share of a global batch, which it takes in `parts` equal pieces."""
        unit = self.size * parts
        if batch_size % unit:
            below = batch_size // unit * unit
            fits = f"{below} or {below + unit}" if below else f"{unit}"
            pieces = f" × {parts} accumulation steps" if parts > 1 else ""
            raise UserError(f"{key}={batch_size} does not divide over {self.size} processes{pieces}; use {fits}")
        return batch_size // self.size
