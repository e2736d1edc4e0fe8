"""Trees of arrays in Orbax folders, read without regard to the devices that wrote them."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from trainkeel.errors import UserError


def write_tree(folder: Path, tree: Any) -> None:
    """By way of a temporary folder: on a full disk Orbax's threads print dozens of tracebacks, and raise no OSError."""
    with tempfile.TemporaryDirectory() as temporary:
        size = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(tree))
        try:  # That folder may be on the same disk.
            (probe := Path(temporary, "probe")).write_bytes(bytes(size + 2**20))
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror} in the temporary folder (TMPDIR)", temporary) from None
        probe.unlink()
        with ocp.PyTreeCheckpointer() as checkpointer:
            checkpointer.save(written := Path(temporary, "tree").absolute(), tree)
        for file in filter(Path.is_file, written.rglob("*")):
            (target := folder / file.relative_to(written)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


def read_tree(folder: Path) -> Any:
    """Every leaf as a numpy array."""
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no checkpoint folder {folder}")
    if not (folder / "_METADATA").is_file():
        raise UserError(f"{folder} is not an Orbax checkpoint: it has no _METADATA file")
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            outline = checkpointer.metadata(folder.absolute()).item_metadata.tree
            as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), outline)
            return checkpointer.restore(folder.absolute(), restore_args=as_numpy)
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them.
        raise UserError(f"{folder} is damaged: {str(error).strip().partition(chr(10))[0][:200]}") from error
