"""Standard streams whose reader may go away, as `tee` does on Ctrl-C and `head` does after its lines."""

import os
from contextlib import suppress
from typing import Any, TextIO


def silence(stream: TextIO) -> None:
    """Discard all further output to the stream, so that Python's last flush cannot fail."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


class Forgiving:
    """A stream that ignores write errors. A lost message is no reason to end a run before it has saved."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
