"""`train` and `train-prior`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizer_train.config import PriorTrainConfig
from tokenizer_train.configure import PATH_KEYS, prior_config, prior_config_over, train_config, with_absolute_paths
from tokenizer_train.stored import PACKAGE, Stored
from tokenizer_train.training.prior_stage import PriorStage
from tokenizer_train.training.tokenizer_stage import TokenizerStage
from trainkeel.checkpoints import run_checkpoints
from trainkeel.commands import PYTHON_OBJECT, refuse_other_run
from trainkeel.config import Overrides, Sources, to_dict
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.torch import Runtime
from trainkeel.training import fit
from trainkeel.vision.commands import check_run_folder, inherited_data, refuse_seen_examples, run_identity
from trainkeel.vision.data import open_run_data


def train(
    out: PathLike, *, preset: str | None = None, config: Sources = (), overrides: Overrides = (), data: object = None
) -> dict[str, Any]:
    """Train a tokenizer in the folder `out`, or continue the run there, and return its results.

    Args:
        config: One or more YAML files (ours or the original's), mappings or `TrainConfig`s; later ones win.
        overrides: Such as `["run.steps=100"]` or `{"run.steps": 100}`.
        data: Replaces `data.source`: an array, an (images, labels) pair or a dataset.
    """
    settings = with_absolute_paths(train_config(preset, config, overrides))
    refuse_other_run(out, PACKAGE, stage=1)
    check_run_folder(out, settings, PATH_KEYS, data)
    runtime = Runtime(settings.run)
    stage = TokenizerStage(settings, open_run_data(settings.data, data, None, run_identity(out)), runtime, preset)
    return fit(stage, stage.config, out)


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
    """Train a prior in `out` on the tokens of the tokenizer in the run or export `source`.

    Args:
        source: None, when a run continues, takes the copy that the run holds.
        preset: By default the tokenizer's, if no `config` is given. It, `config`, `overrides` and `data` are as for
            `train`.
        allow_code: Import the `module:factory` that the tokenizer names as its data.
    """
    refuse_other_run(out, PACKAGE, stage=2)
    stored, preset, settings = resolve_prior(source, out, preset, config, overrides, data is not None)
    stored.allow_code = allow_code
    asked = prior_config(preset, config, overrides).data  # Without what it inherits from the tokenizer.
    keys = ["eval_source"] + ["source"] * (data is None)
    stored.refuse_unnamed_code([f"data.{key}" for key in keys if getattr(asked, key) != getattr(settings.data, key)])
    check_run_folder(out, settings, PATH_KEYS, data, source)
    stage = PriorStage(with_absolute_paths(settings), stored, Runtime(settings.run), data, preset, run_identity(out))
    return fit(stage, stage.config, out)


def resolve_prior(
    tokenizer: PathLike | None,
    out: PathLike | None,
    preset: str | None,
    config: Sources,
    overrides: Overrides,
    own_data: bool = False,
) -> tuple[Stored, str | None, PriorTrainConfig]:
    """The stored tokenizer, the preset and the config of a `train_prior` call."""
    if tokenizer is None and not (out and run_checkpoints(Path(out)).all()):
        raise UserError("--from is required: the run or export of a tokenizer")
    source = Stored(tokenizer) if tokenizer is not None else Stored(str(out), "last")
    preset = preset or (None if config else source.info["preset"])
    known = to_dict(source.config.data)
    asked = with_absolute_paths(prior_config_over({"data": known}, preset, config, overrides)).data.source
    new_source = known["source"] != (PYTHON_OBJECT if own_data else asked)
    settings = prior_config_over({"data": inherited_data(known, new_source)}, preset, config, overrides)
    if not new_source:
        refuse_seen_examples(source.config.data, replace(settings.data, source=source.config.data.source))
    return source, preset, settings
