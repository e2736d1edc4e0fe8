"""Copying what is printed into a file."""

import io
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO

from trainkeel.io import PathLike

Stream = IO[str] | io.TextIOBase


class Tee(io.TextIOBase):
    """A text stream that writes to several. Those that are None or closed are skipped."""

    def __init__(self, *streams: Stream | None) -> None:
        self._streams = [stream for stream in streams if stream is not None]

    def _open_streams(self) -> list[Stream]:
        return [stream for stream in self._streams if not getattr(stream, "closed", False)]

    def write(self, s: str) -> int:
        for stream in self._open_streams():
            stream.write(s)
        return len(s)

    def flush(self) -> None:
        for stream in self._open_streams():
            stream.flush()

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return any(hasattr(stream, "isatty") and stream.isatty() for stream in self._open_streams())

    def fileno(self) -> int:
        """The first descriptor among the streams. What is written straight to it reaches that stream alone."""
        for stream in self._open_streams():
            with suppress(AttributeError, OSError):
                return stream.fileno()
        raise io.UnsupportedOperation("none of the streams has a file descriptor")


class _ConsoleLog(io.TextIOWrapper):
    def __init__(self, path: Path) -> None:
        super().__init__(path.open("ab"), encoding="utf-8", errors="backslashreplace", line_buffering=True)
        self._replaced = {name: (getattr(sys, name), Tee(getattr(sys, name), self)) for name in ("stdout", "stderr")}
        for name, (_, tee) in self._replaced.items():
            setattr(sys, name, tee)

    def close(self) -> None:
        for name, (before, tee) in self._replaced.items():
            if getattr(sys, name) is tee:  # A later redirection is not ours to undo.
                setattr(sys, name, before)
        super().close()


def setup_console_log(logdir: PathLike, filename: str = "console.log") -> io.TextIOWrapper:
    """Append standard output and error to a file too, until the returned file is closed or its `with` block ends."""
    Path(logdir).mkdir(parents=True, exist_ok=True)
    return _ConsoleLog(Path(logdir) / filename)
