"""The `import` command: convert the weights of CLD or SynLayers to an export."""

from pathlib import Path

from layered_flux.models.pretrained import base_identity, check_base, check_tuning
from layered_flux.original.loading import translate
from layered_flux.stored import INFO, PART
from trainkeel.checkpoints import write_export
from trainkeel.config import to_dict
from trainkeel.io import PathLike, check_output
from trainkeel.scopes import restores_settings


@restores_settings
def import_original(path: PathLike, out: PathLike) -> Path:
    """Write the trained weights that an `infer.yaml` names as an export, which refers to the frozen weights by path.

    Args:
        path: The `infer.yaml` of CLD or SynLayers.
        out: The folder to write. An earlier export in it is replaced.

    Returns:
        The export's folder.

    Raises:
        UserError: If a file is missing or does not fit the others, or `out` holds anything other than an export.
    """
    check_output(out, folder=True, inputs=[path])
    config, tuning = translate(path)
    check_base(config.base)
    check_tuning(config, tuning)
    metadata = {"step": 0, "metrics": {}, "identity": base_identity(config.base), "info": INFO}
    return write_export(out, {PART: tuning.tensors(config.lora)}, config=to_dict(config), **metadata)
