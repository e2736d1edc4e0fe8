"""`train`."""

from dataclasses import replace
from typing import Any

from layered_flux.configure import train_config, with_absolute_paths
from layered_flux.sources import PYTHON_OBJECT, open_data
from layered_flux.stored import Stored
from layered_flux.training.trainer import LayerTrainer
from trainkeel.errors import UserError
from trainkeel.files import PathLike, check_output
from trainkeel.keys import Overrides, Sources, named_keys
from trainkeel.loop import fit
from trainkeel.torch import Runtime


def train(
    out: PathLike, *, preset: str | None = None, config: Sources = (), overrides: Overrides = (), data: object = None
) -> dict[str, Any]:
    """Train in the folder `out`, or continue the run there, and return its results.

    Args:
        config: One or more YAML files, mappings or `TrainConfig`s; later ones win.
        overrides: Such as `["run.steps=100"]` or `{"run.steps": 100}`.
        data: Replaces `data.source`: a sequence of `Design`s.
    """
    settings = with_absolute_paths(train_config(preset, config, overrides))
    if data is not None:
        settings = replace(settings, data=replace(settings.data, source=PYTHON_OBJECT))
    if settings.data.source and (idle := sorted(key for key in named_keys(overrides) if key.startswith("synth."))):
        raise UserError(f"{idle[0]} has no effect when data.source is set")
    Stored.refuse_other_stage(check_output(out, folder=True), 1)
    trainer = LayerTrainer(settings, *open_data(settings, data), Runtime(settings.run))
    return fit(trainer, trainer.config, out)
