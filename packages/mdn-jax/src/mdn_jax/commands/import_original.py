"""`import`: converts a run of the original project."""

from collections.abc import Sequence
from pathlib import Path

from mdn_jax.original.runs import load_original
from trainkeel.io import PathLike, check_output, read_npz
from trainkeel.scopes import restores_settings


@restores_settings
def import_original(
    path: PathLike, out: PathLike, *, statistics: PathLike | None = None, names: Sequence[str] | None = None
) -> Path:
    """Convert a run of the original project to an export, which `load_model` reads.

    Args:
        path: The folder that holds `post_mdn`.
        out: The folder to write.
        statistics: An .npz file with the `x_mean` and `x_std` by which the run's script standardised x.
        names: The names of the parameters.

    Returns:
        The folder that was written.

    Raises:
        UserError: If the run fits none of the original's layouts, or `out` would replace other files.
    """
    check_output(out, folder=True, inputs=[path, statistics])
    given = read_npz(statistics, ("x_mean", "x_std")) if statistics else {}
    return load_original(path, x_mean=given.get("x_mean"), x_std=given.get("x_std"), names=names).save(out)
