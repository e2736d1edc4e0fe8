"""Opens members of a zip archive by their positions, without parsing the archive's directory again."""

import struct
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, cast

import numpy as np

LOCAL_HEADER = struct.Struct("<4s22xHH")  # The signature, and the lengths of the name and of the extra field.
SIGNATURE = b"PK\x03\x04"
ENCRYPTED = 0x41  # The flag bits of both kinds of encryption.
FIELDS = ("header_offset", "compress_size", "file_size", "compress_type", "CRC", "flag_bits")


class ZipIndex:
    """Where some members of an archive lie. It holds no open file, so threads and processes can share it.

    A `ZipFile` keeps a Python object for each member, and every worker would have to build them again. This keeps
    one array, with 56 bytes for each member.
    """

    def __init__(self, path: Path, archive: zipfile.ZipFile, members: Sequence[zipfile.ZipInfo]) -> None:
        self.path = path.absolute()
        values = (getattr(info, field) for info in members for field in FIELDS)
        fields = np.fromiter(values, np.int64).reshape(-1, len(FIELDS))
        # A member must end before the next begins. Members that share their bytes are how a zip bomb is made.
        starts = np.sort([*(info.header_offset for info in archive.infolist()), np.iinfo(np.int64).max])
        self._rows = np.column_stack([fields, starts[np.searchsorted(starts, fields[:, 0]) + 1]])

    def open(self, index: int) -> IO[bytes]:
        """Open a member as `ZipFile.open` does: it is unpacked as it is read, and its CRC is checked at its end."""
        *fields, limit = self._rows[index].tolist()
        info = zipfile.ZipInfo(self.path.name)
        for field, value in zip(FIELDS, fields, strict=True):
            setattr(info, field, value)
        if info.flag_bits & ENCRYPTED:
            raise zipfile.BadZipFile("it is encrypted")
        with ExitStack() as on_error:
            file = on_error.enter_context(self.path.open("rb"))
            file.seek(info.header_offset)
            header = file.read(LOCAL_HEADER.size)
            if len(header) < LOCAL_HEADER.size or not header.startswith(SIGNATURE):
                raise zipfile.BadZipFile("its header in the archive is damaged")
            start = file.seek(sum(LOCAL_HEADER.unpack(header)[1:]), 1)
            if start + info.compress_size > limit:
                raise zipfile.BadZipFile("it overlaps another member of the archive")
            member = zipfile.ZipExtFile(file, "r", info, None, True)  # Closing the member closes the file.
            on_error.pop_all()
        return cast(IO[bytes], member)
