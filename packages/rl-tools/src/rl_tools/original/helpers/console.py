"""Copying what is printed into a file."""

import io
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO

from trainkeel.io import PathLike

Stream = IO[str] | io.TextIOBase


class Tee(io.TextIOBase):
    """A text stream that writes to several streams.

    Args:
        *streams: The streams. Those that are None or closed are skipped.
    """

    def __init__(self, *streams: Stream | None) -> None:
        self._streams = [stream for stream in streams if stream is not None]

    def _open_streams(self) -> list[Stream]:
        return [stream for stream in self._streams if not getattr(stream, "closed", False)]

    def write(self, s: str) -> int:
        """Write to every open stream.

        Args:
            s: The text.

        Returns:
            The number of characters in `s`.
        """
        for stream in self._open_streams():
            stream.write(s)
        return len(s)

    def flush(self) -> None:
        """Flush every open stream."""
        for stream in self._open_streams():
            stream.flush()

    def writable(self) -> bool:
        """Say that this stream can be written to.

        Returns:
            Always True.
        """
        return True

    def isatty(self) -> bool:
        """Say whether the output reaches a terminal.

        Returns:
            True if any open stream is a terminal.
        """
        return any(hasattr(stream, "isatty") and stream.isatty() for stream in self._open_streams())

    def fileno(self) -> int:
        """Get a file descriptor. What is written directly to it reaches only one of the streams.

        Returns:
            The descriptor of the first open stream that has one.

        Raises:
            io.UnsupportedOperation: If no stream has one.
        """
        for stream in self._open_streams():
            with suppress(AttributeError, OSError):
                return stream.fileno()
        raise io.UnsupportedOperation("none of the streams has a file descriptor")


class _ConsoleLog(io.TextIOWrapper):
    """A log file that receives a copy of standard output and error for as long as it is open."""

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
    """Start copying standard output and error to a file.

    Args:
        logdir: The file's folder, which is created if necessary.
        filename: The file's name. An existing file is appended to.

    Returns:
        The open file. Closing it, or leaving its `with` block, restores both streams.
    """
    Path(logdir).mkdir(parents=True, exist_ok=True)
    return _ConsoleLog(Path(logdir) / filename)
