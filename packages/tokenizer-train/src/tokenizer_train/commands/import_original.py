"""The `import` command, which converts the original project's checkpoint folders to an export."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizer_train.config import PRESETS, PriorTrainConfig, StageConfig, TrainConfig, translate_sources
from tokenizer_train.models.prior import Prior
from tokenizer_train.models.tokenizer import Tokenizer
from tokenizer_train.original.checkpoints import OriginalFolder, numbered_classes
from tokenizer_train.original.releases import RELEASED_PRESETS, fetch
from tokenizer_train.original.translation.layers import split_sources
from tokenizer_train.original.translation.translate import Translator
from tokenizer_train.stored import describe
from trainkeel.checkpoints import write_export
from trainkeel.commands import Weights
from trainkeel.config import Overrides, Sources, load_config, to_dict
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output
from trainkeel.scopes import restores_settings


@restores_settings
def import_original(
    path: PathLike,
    out: PathLike,
    *,
    prior: PathLike | None = None,
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    weights: Weights = "auto",
    prior_weights: Weights = "auto",
) -> Path:
    """Convert checkpoint folders of the original project to an export.

    The folders hold no config, so it must come from `preset` or `config`. A released folder's name implies its preset.

    Args:
        path: The tokenizer's folder, either local or as `hf://OWNER/REPO/FOLDER`.
        out: The folder to write.
        prior: The prior's folder. Without it, the export keeps any companion prior in the tokenizer's folder.
        preset: The name of a built-in config.
        config: The YAML files that the networks were trained with.
        overrides: The overrides that they were trained with.
        weights: "ema" or "raw", for the tokenizer. "auto" takes the weights of the published figures, which are the
            EMA except for OneStage, unless the config's `ema_reconstruction` is false.
        prior_weights: "ema" or "raw", for the prior. "auto" is raw, unless the config's `ema_sampling` is true.

    Returns:
        The folder that was written.

    Raises:
        UserError: If there is no config, or the weights cannot be read or do not fit it.
    """
    check_output(out, folder=True, inputs=[path, prior, *split_sources(config)])
    if preset is None and not config:
        preset = RELEASED_PRESETS.get(Path(prior or path).name)
    if preset is None and not config:
        raise UserError(f"{prior or path} holds no config and is not named like a release: pass --config or --preset")
    stage1, stage2 = _stage_configs(preset, config, overrides, with_prior=prior is not None)
    size, channels = stage1.data.image_size, stage1.data.channels
    if isinstance(size, str) or isinstance(channels, str):
        raise UserError("data.image_size and data.channels must be set to import a tokenizer")
    height, width = (size, size) if isinstance(size, int) else size

    folder = OriginalFolder(fetch(path))
    switches = _ema_switches(config, overrides)
    published_raw = preset == "prologue-onestage" or switches.get("ema_reconstruction") is False
    tokenizer_ema = {"ema": True, "raw": False, "auto": folder.has_ema("encoder") and not published_raw}[weights]
    prior_ema = prior_weights == "ema" or (prior_weights == "auto" and bool(switches.get("ema_sampling")))

    state = {"tokenizer": folder.read_tokenizer(tokenizer_ema)}
    classes = numbered_classes(state["tokenizer"])
    tokenizer = folder.load_into(Tokenizer(stage1.model, (channels, height, width), len(classes)), state["tokenizer"])

    prior_folder = folder if prior is None else OriginalFolder(fetch(prior))
    prior_model = None
    prior_classes: tuple[str, ...] = ()
    if prior is not None or "prior" in prior_folder.files:
        state["prior"] = prior_folder.read("prior", prior_ema)
        prior_classes = numbered_classes(state["prior"])
        prior_model = Prior(stage2.model if stage2 else stage1.prior, tokenizer.layout, len(prior_classes))
        prior_folder.load_into(prior_model, state["prior"])

    info = describe(2 if stage2 else 1, tokenizer, classes or prior_classes, prior_model, prior_classes, preset)
    is_ema = prior_ema if stage2 else tokenizer_ema
    info["weights"] = "ema" if is_ema else "raw"
    saved: StageConfig = stage2 or stage1
    saved = replace(saved, data=replace(saved.data, intensity_range=(0.0, 255.0)))
    return write_export(out, state, step=0, config=to_dict(saved), info=info)


def _stage_configs(
    preset: str | None, config: Sources, overrides: Overrides, with_prior: bool
) -> tuple[TrainConfig, PriorTrainConfig | None]:
    """Return the config of each stage. Keys that only affect training are not translated, so none is refused."""
    layers, own_overrides = translate_sources(config, overrides, Translator.trained_tokenizer)
    layers = [*PRESETS.layers(preset, "train"), *layers, {"phases": "1:DO_PRIOR_AR:1"}]  # Valid for every variant.
    if not with_prior:
        return load_config(TrainConfig, *layers, overrides=own_overrides), None
    # With a prior, the overrides in this package's style apply to the prior's stage.
    stage1 = load_config(TrainConfig, *layers)
    layers, own_overrides = translate_sources(config, overrides, Translator.trained_prior)
    layers = [{"data": stage1.data}, *PRESETS.layers(preset, "train-prior"), *layers]
    return stage1, load_config(PriorTrainConfig, *layers, overrides=own_overrides)


def _ema_switches(config: Sources, overrides: Overrides) -> dict[str, Any]:
    """Read `ema_reconstruction` and `ema_sampling` from a config in the original's style."""
    switches: dict[str, Any] = {}

    def record(translator: Translator) -> dict[str, Any]:
        for key in ("ema_reconstruction", "ema_sampling"):
            switches.setdefault(key, translator.get(key))  # Only the first call sees the whole config.
        return {}

    translate_sources(config, overrides, record)
    return switches
