"""The `import` command, which converts a checkpoint of the original to an export."""

from pathlib import Path

from lsgm_utils.config import PATH_KEYS
from lsgm_utils.original.checkpoints import convert
from lsgm_utils.stored import describe
from trainkeel.checkpoints import write_export
from trainkeel.commands import Weights
from trainkeel.config import Overrides, absolute_paths, named_keys, to_dict
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output
from trainkeel.scopes import restores_settings

IMPORT_KEYS = ("data.", "eval.", "likelihood.", "sampling.")


@restores_settings
def import_original(path: PathLike, out: PathLike, *, weights: Weights = "auto", overrides: Overrides = ()) -> Path:
    """Convert a checkpoint of NVlabs/LSGM to an export.

    Args:
        path: The checkpoint, such as checkpoint.pt or checkpoint_fid.pt.
        out: The folder to write.
        weights: Which of the prior's weights to take: "ema", "raw", or "auto" for the EMA weights if there are any.
        overrides: Changes to the `data.`, `eval.`, `likelihood.` and `sampling.` keys, such as `data.source`.

    Returns:
        The export's path.

    Raises:
        UserError: If the file is no such checkpoint, lacks those weights, or holds objects that are unsafe to load.
    """
    if idle := sorted(key for key in named_keys(overrides) if not key.startswith(IMPORT_KEYS)):
        raise UserError(f"{idle[0]} cannot change in this command; only {', '.join(IMPORT_KEYS)} can")
    check_output(out, folder=True, inputs=[path])
    model, config, used, step = convert(path, weights != "raw", overrides)
    if weights not in ("auto", used):
        raise UserError(f"{path} holds only {used} weights; leave out --weights")
    settings = to_dict(absolute_paths(config, PATH_KEYS))
    info = describe(model, weights=used)
    return write_export(out, dict(model.named_children()), step=step, config=settings, info=info)
