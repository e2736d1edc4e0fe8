"""The `train` command: stage 1, which trains a tokenizer."""

from typing import Any

from tokenizer_train.config import PATH_KEYS, train_config
from tokenizer_train.stored import PACKAGE
from tokenizer_train.training.tokenizer_stage import TokenizerStage
from trainkeel.commands import refuse_other_run
from trainkeel.config import Overrides, Sources, absolute_paths
from trainkeel.io import PathLike
from trainkeel.scopes import restores_settings
from trainkeel.torch import command_runtime
from trainkeel.training import fit
from trainkeel.vision.commands import check_run_folder, run_identity
from trainkeel.vision.data import open_run_data


@restores_settings
def train(
    out: PathLike, *, preset: str | None = None, config: Sources = (), overrides: Overrides = (), data: object = None
) -> dict[str, Any]:
    """Train a tokenizer in the folder `out`, or continue the run there.

    Args:
        out: The run folder.
        preset: The name of a built-in config to start from, such as "tiny".
        config: One or more YAML files (ours or the original project's), mappings or `TrainConfig`s. Later ones win.
        overrides: Values for single keys, such as `["run.steps=100"]` or `{"run.steps": 100}`.
        data: Images in memory, which replace `data.source`: an array, an (images, labels) pair or a dataset.

    Returns:
        The run's results, as written to its results.json.

    Raises:
        UserError: If the config or the data is invalid, or `out` holds a run that this call cannot continue.

    Example:
        >>> results = train("run", preset="tiny", overrides={"run.steps": 2})
        >>> results["step"]
        2
    """
    trainer = build_trainer(out, preset=preset, config=config, overrides=overrides, data=data)
    return fit(trainer, trainer.config, out)


def build_trainer(
    out: PathLike, *, preset: str | None = None, config: Sources = (), overrides: Overrides = (), data: object = None
) -> TokenizerStage:
    """Check the arguments of `train` and return its trainer, untrained."""
    settings = absolute_paths(train_config(preset, config, overrides), PATH_KEYS)
    refuse_other_run(out, PACKAGE, stage=1)
    check_run_folder(out, settings, PATH_KEYS, data)
    runtime = command_runtime(settings.run)
    run_data = open_run_data(settings.data, data, None, run_identity(out))
    return TokenizerStage(settings, run_data, runtime, preset)
