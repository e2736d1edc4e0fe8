"""The original project's savers and loaders, with its folder layouts."""

import logging
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from mdn_jax.runtime.orbax_trees import read_tree, write_tree
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output, remove_folder, swap_folder, temporary_beside

log = logging.getLogger(__name__)
SHARED, GENERATOR = "ckpt_multi_mdn/multi_mdn_0", "gen/ckpt_gen/gen_0"
ORBAX_MARKS = ("_METADATA", "_CHECKPOINT_METADATA")
ORBAX_NAMES = re.compile(
    r"_(CHECKPOINT_)?METADATA|_sharding|_strings\.json|array_metadatas|commit_success\.txt|d|manifest\.ocdbt|ocdbt\..+"
)
Loaded = tuple[nn.Module, dict[str, Any]]


def save_MDN(ckpt_dir: PathLike, dim: int, params: Any) -> None:
    """Save one coordinate's MDN to `<ckpt_dir>/ckpt_<dim>`. An earlier checkpoint stays until the new one is whole.

    Args:
        ckpt_dir: The folder of all coordinates' checkpoints.
        dim: The coordinate's index.
        params: The tree of arrays to save.

    Raises:
        UserError: If the target holds files but is no Orbax checkpoint.
    """
    _save(Path(ckpt_dir, f"ckpt_{dim}"), params)


def save_multiMDN(path: PathLike, params: Any) -> None:
    """Save an MDN that all coordinates share to `<path>/ckpt_multi_mdn/multi_mdn_0`.

    Args:
        path: The folder to save under.
        params: The tree of arrays, which is saved as `{"params": params}`.

    Raises:
        UserError: If the target holds files but is no Orbax checkpoint.
    """
    _save(Path(path, SHARED), {"params": params})


def save_gen(path: PathLike, params: Any) -> None:
    """Save a copula's network to `<path>/gen/ckpt_gen/gen_0`.

    Args:
        path: The run folder.
        params: The tree of arrays to save.

    Raises:
        UserError: If the target holds files but is no Orbax checkpoint.
    """
    _save(Path(path, GENERATOR), params)


def load_MDN(
    ckpt_dir: PathLike,
    model_def: Callable[..., nn.Module],
    rng_key: Any,
    hidden_dims: Sequence[int],
    K: int,
    x_dim: int,
) -> Loaded:
    """Build an MDN and load its variables.

    Args:
        ckpt_dir: The checkpoint folder.
        model_def: The model's class, which is called as `model_def(hidden_dims=, K=)`.
        rng_key: A JAX random key, used only to trace the model's shapes.
        hidden_dims: The widths of the hidden layers.
        K: The number of components.
        x_dim: The width of x.

    Returns:
        The model, and its variables as `{"params": ...}`.

    Raises:
        FileNotFoundError: If the folder is missing.
        ValueError: If a saved array does not fit the model.
    """
    return _load(Path(ckpt_dir), model_def(hidden_dims=hidden_dims, K=K), rng_key, x_dim)


def load_gen(
    ckpt_dir: PathLike,
    model_def: Callable[..., nn.Module],
    rng_key: Any,
    emb_dim: int,
    hidden_dims: Sequence[int],
    z_dim: int,
    x_dim: int,
    out_dim: int,
) -> Loaded:
    """Build an implicit copula, which is called on (z, x), and load its variables.

    Args:
        ckpt_dir: The checkpoint folder.
        model_def: The model's class, which is called as `model_def(emb_dim=, hidden_dims=, out_dim=)`.
        rng_key: A JAX random key, used only to trace the model's shapes.
        emb_dim: The width of the embeddings of z and x.
        hidden_dims: The widths of the hidden layers.
        z_dim: The width of the noise z.
        x_dim: The width of x.
        out_dim: The number of parameters.

    Returns:
        The model, and its variables as `{"params": ...}`.

    Raises:
        FileNotFoundError: If the folder is missing.
        ValueError: If a saved array does not fit the model.
    """
    model = model_def(emb_dim=emb_dim, hidden_dims=hidden_dims, out_dim=out_dim)
    return _load(Path(ckpt_dir), model, rng_key, z_dim, x_dim)


def read_params(folder: Path) -> dict[str, Any]:
    """Return the layers in a checkpoint, without its outer `params` levels."""
    tree = read_tree(folder)
    while isinstance(tree, Mapping) and list(tree) == ["params"]:
        tree = tree["params"]
    return dict(tree)


def _save(target: Path, tree: Any) -> None:
    """Write the tree beside `target`, and then swap the two."""
    target = check_output(target, folder=True).resolve()  # Resolving it lets a symbolic link stay one.
    for folder in (target, _previous(target)):
        if any(folder.glob("*")) and not any((folder / name).is_file() for name in ORBAX_MARKS):
            raise UserError(f"{folder} is not an Orbax checkpoint, so it is not replaced; save to another folder")
    scratch = temporary_beside(target)
    new, old = scratch / "new", _previous(target)
    try:
        write_tree(new, tree)
        if target.exists():
            _retire(old, target)  # A killed save may have left it.
        swap_folder(new, target, old)
        _retire(old, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    log.info("saved %s", target)


def _retire(old: Path, successor: Path) -> None:
    """Delete a checkpoint that was replaced. What someone has put beside Orbax's files moves to its successor."""
    if not old.exists():
        return
    for path in list(old.iterdir()):
        if not ORBAX_NAMES.fullmatch(path.name):
            if (successor / path.name).exists():
                raise UserError(f"{path} is left from an earlier save, and {successor} has that name too; remove one")
            path.rename(successor / path.name)
    remove_folder(old)


def _previous(target: Path) -> Path:
    """Return the place where the old checkpoint waits between the two renames of a swap."""
    return target.with_name(f".previous-{target.name}")


def _load(folder: Path, model: nn.Module, key: Any, *widths: int) -> Loaded:
    """Load a checkpoint for a model whose inputs have these widths, and check every shape."""
    if not folder.exists() and _previous(folder.resolve()).exists():
        folder = _previous(folder.resolve())
    saved = flatten_dict(read_params(folder), sep="/")
    inputs = [jnp.zeros((1, width)) for width in widths]
    wanted = flatten_dict(jax.eval_shape(model.init, key, *inputs)["params"], sep="/")
    for name in sorted(wanted.keys() | saved.keys()):
        there, here = (tree[name].shape if name in tree else "absent" for tree in (saved, wanted))
        if there != here:
            raise ValueError(f"{name} is {there} in {folder}, but {here} in the model")
    arrays = {name: jnp.asarray(saved[name], leaf.dtype) for name, leaf in wanted.items()}
    return model, {"params": unflatten_dict(arrays, sep="/")}
