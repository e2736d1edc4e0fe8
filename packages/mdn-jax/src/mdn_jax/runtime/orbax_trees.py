"""Trees of arrays in Orbax folders, read without regard to the devices that wrote them."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from trainkeel.errors import UserError


def write_tree(folder: Path, tree: Any) -> None:
    """Save a tree as the new Orbax checkpoint `folder`."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    # On a full disk Orbax's threads print dozens of tracebacks and raise no OSError, so test for room first.
    with tempfile.TemporaryFile(dir=folder.parent) as probe:
        probe.write(bytes(sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(tree)) + 2**20))
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folder.absolute(), tree)


def read_tree(folder: Path) -> Any:
    """Return the saved tree, with every leaf as a NumPy array."""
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
