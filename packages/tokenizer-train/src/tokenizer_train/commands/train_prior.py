"""The `train-prior` command: stage 2, which trains a prior on the tokens of a frozen tokenizer."""

from pathlib import Path
from typing import Any

from tokenizer_train.config import PATH_KEYS, PriorTrainConfig, prior_config, prior_config_over
from tokenizer_train.stored import PACKAGE, Stored
from tokenizer_train.training.prior_stage import PriorStage
from trainkeel.checkpoints import run_checkpoints
from trainkeel.commands import refuse_other_run
from trainkeel.config import Overrides, Sources, absolute_paths
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.scopes import restores_settings
from trainkeel.torch import command_runtime
from trainkeel.training import fit
from trainkeel.vision.commands import check_run_folder, load_stage_two_config, run_identity


@restores_settings
def train_prior(
    source: PathLike | None,
    out: PathLike,
    *,
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    data: object = None,
    allow_code: bool = False,
) -> dict[str, Any]:
    """Train a prior on the tokens of a trained tokenizer, or continue the run in `out`.

    Args:
        source: The tokenizer's run or export. A run that continues may pass None, to use the copy that it holds.
        out: The run folder.
        preset: The name of a built-in config. If no `config` is given, the default is the tokenizer's preset.
        config: One or more YAML files (ours or the original project's), mappings or `PriorTrainConfig`s. Later ones
            win.
        overrides: Values for single keys, such as `["run.steps=100"]` or `{"run.steps": 100}`.
        data: Images in memory, which replace `data.source`: an array, an (images, labels) pair or a dataset.
        allow_code: Whether to import a `module:factory` that the tokenizer's config names as its data or quantizer.

    Returns:
        The run's results, as written to its results.json.

    Raises:
        UserError: If the tokenizer, the config or the data is invalid, or `out` holds a run that this call cannot
            continue.
    """
    trainer = build_trainer(
        source, out, preset=preset, config=config, overrides=overrides, data=data, allow_code=allow_code
    )
    return fit(trainer, trainer.config, out)


def build_trainer(
    source: PathLike | None,
    out: PathLike,
    *,
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    data: object = None,
    allow_code: bool = False,
) -> PriorStage:
    """Check the arguments of `train_prior` and return its trainer, untrained."""
    refuse_other_run(out, PACKAGE, stage=2)
    stored, preset, settings = resolve_prior(source, out, preset, config, overrides, data is not None)
    stored.allow_code = allow_code
    asked = prior_config(preset, config, overrides).data  # The caller's own keys, without the inherited ones.
    keys = ["eval_source", "source"] if data is None else ["eval_source"]
    stored.refuse_unnamed_code([f"data.{key}" for key in keys if getattr(asked, key) != getattr(settings.data, key)])
    check_run_folder(out, settings, PATH_KEYS, data, source)
    settings = absolute_paths(settings, PATH_KEYS)
    return PriorStage(settings, stored, command_runtime(settings.run), data, preset, run_identity(out))


def resolve_prior(
    tokenizer: PathLike | None,
    out: PathLike | None,
    preset: str | None,
    config: Sources,
    overrides: Overrides,
    own_data: bool = False,
) -> tuple[Stored, str | None, PriorTrainConfig]:
    """Return the stored tokenizer, the preset and the config that a `train_prior` call stands for."""
    if tokenizer is None and not (out and run_checkpoints(Path(out)).all()):
        raise UserError("--from is required: the run or export of a tokenizer")
    source = Stored(tokenizer) if tokenizer is not None else Stored(str(out), "last")
    if not preset and not config:
        preset = source.info["preset"]
    settings = load_stage_two_config(
        source.config.data, lambda data: prior_config_over({"data": data}, preset, config, overrides), own_data
    )
    return source, preset, settings
