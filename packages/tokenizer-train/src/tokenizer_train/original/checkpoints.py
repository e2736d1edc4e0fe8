"""The original's checkpoint folders: numbered safetensors files, recognised by their keys and their order."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from tokenizer_train.config import StageConfig
from tokenizer_train.configure import imported_configs, split_sources
from tokenizer_train.models.config import PriorConfig, TokenizerConfig
from tokenizer_train.models.layout import TokenLayout
from tokenizer_train.models.prior import Prior
from tokenizer_train.models.tokenizer import Tokenizer
from tokenizer_train.original.releases import fetch, released_preset
from tokenizer_train.original.translation.translate import Translator, translate_layers
from tokenizer_train.stored import describe
from trainkeel.checkpoints import write_export
from trainkeel.commands import Weights
from trainkeel.config import Overrides, Sources, load_config, to_dict
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output

KINDS = {"enc": "encoder", "dec": "decoder", "discriminator": "discriminator", "ar_model": "prior"}
NOT_WEIGHTS = ("pos_select_mask", "uncond_ar_labels", "logit_mask", "codebook_size_per_pos")
M = TypeVar("M", bound=nn.Module)


def is_original(folder: PathLike) -> bool:
    return (Path(folder) / "model.safetensors").is_file()


class _Folder:
    """The files of each kind: first the raw weights, then the EMA. Their numbers shift with what a run had."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        if not is_original(path):
            raise UserError(f"{path} has no model.safetensors" if self.path.exists() else f"{path} does not exist")
        names = (re.fullmatch(r"model(?:_(\d+))?\.safetensors", file.name) for file in self.path.iterdir())
        self.files: dict[str, list[Path]] = {}
        for _, name in sorted((int(match[1] or 0), match[0]) for match in names if match):
            try:
                with safe_open(self.path / name, "pt") as file:
                    children = {_key(key).partition(".")[0] for key in file.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise UserError(f"{self.path / name} cannot be read as safetensors: {error}") from error
            for child in children & KINDS.keys():
                self.files.setdefault(KINDS[child], []).append(self.path / name)

    def has_ema(self, kind: str) -> bool:
        # In a tokenizer's folder the prior's last copy is one that training never touched.
        return len(self.files.get(kind, [])) > (2 if kind == "prior" and "encoder" in self.files else 1)

    def read(self, kind: str, ema: bool | None) -> dict[str, Tensor]:
        """With `ema=None`, the EMA if there is one."""
        if kind not in self.files:
            raise UserError(f"{self.path} holds no {kind}")
        if ema and not self.has_ema(kind):
            raise UserError(f"{self.path} holds no EMA of the {kind}; ask for the raw weights")
        weights = load_file(self.files[kind][int(self.has_ema(kind) if ema is None else ema)])
        for key, mask in weights.items():
            if key.endswith("pos_select_mask") and mask.any():
                raise UserError(f"{self.path}: {key} limits the codes by position, which is not supported")
        return {_key(key): x for key, x in weights.items() if not key.endswith(NOT_WEIGHTS)}

    def tokenizer(self, ema: bool | None) -> dict[str, Tensor]:
        return self.read("encoder", ema) | self.read("decoder", ema)


def _key(key: str) -> str:
    return re.sub(r"^(module\.)+", "", key.replace("_orig_mod.", ""))


def _count_classes(weights: Mapping[str, Tensor]) -> int:
    """Without the null class."""
    counts = [x.shape[1] for key, x in weights.items() if key.endswith("cond_proj.0.weight")]
    return max([1, *counts, len(weights.get("bos_emb.weight", ()))]) - 1


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def original_parts(path: PathLike) -> tuple[dict[str, dict[str, Tensor]], dict[str, tuple[str, ...]]]:
    """The networks of a folder, EMA where there is one, under our part names, and the classes of each."""
    folder = _Folder(path)
    parts = {kind: folder.read(kind, None) for kind in folder.files if kind in ("discriminator", "prior")}
    parts |= {"tokenizer": folder.tokenizer(None)} if "encoder" in folder.files else {}
    return parts, {name: _numbered(_count_classes(weights)) for name, weights in parts.items()}


def _loaded(model: M, weights: Mapping[str, Tensor], folder: _Folder) -> M:
    own = model.state_dict()
    for key in sorted(own.keys() | weights.keys()):
        shapes = [list(side[key].shape) if key in side else "absent" for side in (weights, own)]
        if shapes[0] != shapes[1]:
            raise UserError(
                f"{folder.path} does not fit the config: {key} is {shapes[0]} there, {shapes[1]} by the config"
            )
    model.load_state_dict(weights)
    return model.eval()


def _tokenizer_of(config: Mapping[Any, Any]) -> tuple[TokenizerConfig, tuple[int, int, int]]:
    translator = Translator(config)
    if (size := translator.get("image_size")) is None:
        raise UserError("image_size is missing from the config")
    return load_config(TokenizerConfig, translator.tokenizer()), (translator.get("num_channels", 3), size, size)


def load_original_tokenizer(folder: PathLike, config: Mapping[Any, Any], *, ema: bool = True) -> Tokenizer:
    """The tokenizer in one of the original's folders, in eval mode. `config` is as `load_config` returns it."""
    files = _Folder(fetch(folder))
    weights = files.tokenizer(ema)
    classes = Translator(config).get("num_classes", _count_classes(weights) + 1) - 1
    return _loaded(Tokenizer(*_tokenizer_of(config), classes), weights, files)


def load_original_prior(folder: PathLike, config: Mapping[Any, Any], *, ema: bool = False) -> Prior:
    """The prior in the original's folder of either stage, in eval mode."""
    files, (tokenizer, shape) = _Folder(fetch(folder)), _tokenizer_of(config)
    weights, prior = files.read("prior", ema), load_config(PriorConfig, Translator(config).prior())
    return _loaded(Prior(prior, TokenLayout.of(tokenizer, shape), _count_classes(weights)), weights, files)


def _weights_in_use(config: Sources, overrides: Overrides) -> dict[str, Any]:
    used: dict[str, Any] = {}

    def note(translator: Translator) -> dict[str, Any]:
        used.update({key: translator.get(key) for key in ("ema_reconstruction", "ema_sampling") if key not in used})
        return {}

    translate_layers(split_sources(config), overrides, note)
    return used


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
    """Convert the original's folders, local or `hf://OWNER/REPO/FOLDER`, to an export.

    Args:
        path: The tokenizer's folder.
        prior: Without it, the export keeps the companion prior that the tokenizer's folder may hold.
        preset, config, overrides: The folders hold no config. A released folder's name implies its preset.
        weights, prior_weights: `auto` is as published: the tokenizer's EMA (but OneStage's raw weights), raw priors;
            or as `ema_reconstruction` and `ema_sampling` say.
    """
    check_output(out, folder=True, inputs=[path, prior, *split_sources(config)])
    if preset is None and not config and (preset := released_preset(prior or path)) is None:
        raise UserError(f"{prior or path} holds no config and is not named like a release: pass --config or --preset")
    stage1, stage2 = imported_configs(preset, config, overrides, with_prior=prior is not None)
    if isinstance(size := stage1.data.image_size, str) or isinstance(stage1.data.channels, str):
        raise UserError("data.image_size and data.channels must be set to import a tokenizer")
    shape = (stage1.data.channels, *((size, size) if isinstance(size, int) else size))

    files = _Folder(fetch(path))
    used = _weights_in_use(config, overrides)
    published = False if preset == "prologue-onestage" or used.get("ema_reconstruction") is False else None
    ema = {"ema": True, "raw": False, "auto": published}[weights]
    prior_ema = prior_weights == "ema" or (prior_weights == "auto" and bool(used.get("ema_sampling")))
    tokenizer_ema = files.has_ema("encoder") if ema is None else ema
    state = {"tokenizer": files.tokenizer(tokenizer_ema)}
    classes = _numbered(_count_classes(state["tokenizer"]))
    model = _loaded(Tokenizer(stage1.model, shape, len(classes)), state["tokenizer"], files)
    files, companion = files if prior is None else _Folder(fetch(prior)), None
    if prior is not None or "prior" in files.files:
        state["prior"] = files.read("prior", prior_ema)
        built = Prior(stage2.model if stage2 else stage1.prior, model.layout, _count_classes(state["prior"]))
        companion = _loaded(built, state["prior"], files)
    prior_classes = _numbered(companion.num_classes if companion else 0)
    info = describe(2 if stage2 else 1, model, classes or prior_classes, companion, prior_classes, preset)
    info["weights"] = "ema" if (prior_ema if stage2 else tokenizer_ema) else "raw"
    saved: StageConfig = stage2 or stage1
    saved = dataclasses.replace(saved, data=dataclasses.replace(saved.data, intensity_range=(0.0, 255.0)))
    return write_export(out, state, step=0, config=to_dict(saved), info=info)
