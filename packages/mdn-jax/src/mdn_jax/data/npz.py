"""NPZ files, never unpickled."""

import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainkeel.errors import UserError
from trainkeel.files import PathLike

MAX_BYTES = 2**33  # Unpacked.


def read_npz(path: PathLike, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, NDArray[Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            if missing := [name for name in required if name not in members]:
                raise UserError(f"{path} has no array {missing[0]}; it holds {', '.join(list(members)[:10]) or 'none'}")
            wanted = [name for name in (*required, *optional) if name in members]
            if sum(members[name].file_size for name in wanted) > MAX_BYTES:
                raise UserError(f"{path} unpacks to more than the limit of {MAX_BYTES // 2**30} GiB")
            arrays = {}
            for name in wanted:
                with archive.open(members[name]) as file:
                    arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
            return arrays
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
        raise UserError(f"{path} is not an .npz of plain arrays: {error}") from error
