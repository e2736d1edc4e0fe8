"""The `export` command, which writes a trained model without its training state."""

from pathlib import Path

from tokenizer_train.stored import PARTS, Stored
from trainkeel.commands import Weights
from trainkeel.io import PathLike
from trainkeel.scopes import restores_settings


@restores_settings
def export(path: PathLike, out: PathLike, *, checkpoint: str | int = "best", weights: Weights = "auto") -> Path:
    """Write a model's weights and config, without its optimizers or history.

    Args:
        path: A run, a checkpoint or an export.
        out: The folder to write.
        checkpoint: "best" (the last, if the run ranks none), "last", or a step.
        weights: "ema" or "raw". "auto" takes the EMA weights where there are any.

    Returns:
        The folder that was written.

    Raises:
        UserError: If `path` holds no such model, or `out` holds something that would be lost.
    """
    stored = Stored(path, checkpoint, weights)
    return stored.export(out, [part for part in PARTS if part in stored.info])
