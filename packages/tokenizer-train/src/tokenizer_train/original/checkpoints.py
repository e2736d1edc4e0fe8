"""Reading the original project's checkpoint folders.

A folder holds numbered safetensors files. The numbers depend on which networks a run had, so the files are recognised
by their keys instead. Among the files of one network, the raw weights come first and the EMA weights second.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from tokenizer_train.models.config import PriorConfig, TokenizerConfig
from tokenizer_train.models.layout import TokenLayout
from tokenizer_train.models.prior import Prior
from tokenizer_train.models.tokenizer import Tokenizer
from tokenizer_train.original.releases import fetch
from tokenizer_train.original.translation.translate import Translator
from trainkeel.config import load_config
from trainkeel.errors import UserError
from trainkeel.io import PathLike

# The kind of network that a file holds, by the name of a top-level module in it.
KINDS = {"enc": "encoder", "dec": "decoder", "discriminator": "discriminator", "ar_model": "prior"}
# Buffers that the original stores, and that the networks here do not have.
NOT_WEIGHTS = ("pos_select_mask", "uncond_ar_labels", "logit_mask", "codebook_size_per_pos")
M = TypeVar("M", bound=nn.Module)


def is_original(folder: PathLike) -> bool:
    """Say whether a folder is a checkpoint of the original project."""
    return (Path(folder) / "model.safetensors").is_file()


class OriginalFolder:
    """A checkpoint folder of the original project. `files` lists the files of each kind of network, in order."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        if not is_original(path):
            raise UserError(f"{path} has no model.safetensors" if self.path.exists() else f"{path} does not exist")
        matches = (re.fullmatch(r"model(?:_(\d+))?\.safetensors", file.name) for file in self.path.iterdir())
        numbered_names = sorted((int(match[1] or 0), match[0]) for match in matches if match)
        self.files: dict[str, list[Path]] = {}
        for _, name in numbered_names:
            try:
                with safe_open(self.path / name, "pt") as file:
                    children = {_plain_key(key).partition(".")[0] for key in file.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise UserError(f"{self.path / name} cannot be read as safetensors: {error}") from error
            for child in children & KINDS.keys():
                self.files.setdefault(KINDS[child], []).append(self.path / name)

    def has_ema(self, kind: str) -> bool:
        # A tokenizer's folder ends with an extra copy of the prior, which training never touched.
        return len(self.files.get(kind, [])) > (2 if kind == "prior" and "encoder" in self.files else 1)

    def read(self, kind: str, ema: bool | None) -> dict[str, Tensor]:
        """Read one network's weights. With `ema=None`, these are the EMA weights if there are any."""
        if kind not in self.files:
            raise UserError(f"{self.path} holds no {kind}")
        if ema and not self.has_ema(kind):
            raise UserError(f"{self.path} holds no EMA of the {kind}; ask for the raw weights")
        if ema is None:
            ema = self.has_ema(kind)
        weights = load_file(self.files[kind][1 if ema else 0])
        for key, mask in weights.items():
            if key.endswith("pos_select_mask") and mask.any():
                raise UserError(f"{self.path}: {key} limits the codes by position, which is not supported")
        return {_plain_key(key): x for key, x in weights.items() if not key.endswith(NOT_WEIGHTS)}

    def read_tokenizer(self, ema: bool | None) -> dict[str, Tensor]:
        return self.read("encoder", ema) | self.read("decoder", ema)

    def load_into(self, model: M, weights: Mapping[str, Tensor]) -> M:
        """Load weights from this folder into a model, and return it in eval mode. A misfit is refused by name."""
        own = model.state_dict()
        for key in sorted(own.keys() | weights.keys()):
            got, wanted = [list(side[key].shape) if key in side else "absent" for side in (weights, own)]
            if got != wanted:
                raise UserError(f"{self.path} does not fit the config: {key} is {got} there, {wanted} by the config")
        model.load_state_dict(weights)
        return model.eval()


def _plain_key(key: str) -> str:
    """Remove the prefixes that DDP and `torch.compile` add to a weight's name."""
    return re.sub(r"^(module\.)+", "", key.replace("_orig_mod.", ""))


def numbered_classes(weights: Mapping[str, Tensor]) -> tuple[str, ...]:
    """Return "0", "1", ... for the classes that a network has weights for, without the null class."""
    counts = [x.shape[1] for key, x in weights.items() if key.endswith("cond_proj.0.weight")]
    with_null_class = max([1, *counts, len(weights.get("bos_emb.weight", ()))])
    return tuple(map(str, range(with_null_class - 1)))


def original_parts(path: PathLike) -> tuple[dict[str, dict[str, Tensor]], dict[str, tuple[str, ...]]]:
    """Return the weights and the classes of a folder's networks, by our names. EMA weights are preferred."""
    folder = OriginalFolder(path)
    parts = {kind: folder.read(kind, None) for kind in folder.files if kind in ("discriminator", "prior")}
    if "encoder" in folder.files:
        parts["tokenizer"] = folder.read_tokenizer(None)
    return parts, {name: numbered_classes(weights) for name, weights in parts.items()}


def _tokenizer_config(translator: Translator) -> tuple[TokenizerConfig, tuple[int, int, int]]:
    """Return the tokenizer's config and the shape of its images."""
    size = translator.get("image_size")
    if size is None:
        raise UserError("image_size is missing from the config")
    return load_config(TokenizerConfig, translator.tokenizer()), (translator.get("num_channels", 3), size, size)


def load_original_tokenizer(folder: PathLike, config: Mapping[Any, Any], *, ema: bool = True) -> Tokenizer:
    """Load a tokenizer from a checkpoint of the original project.

    Args:
        folder: The checkpoint folder, either local or as `hf://OWNER/REPO/FOLDER`.
        config: The config that it was trained with, as `load_config` returns it.
        ema: Whether to load the EMA weights instead of the raw ones.

    Returns:
        The tokenizer, in eval mode.

    Raises:
        UserError: If the folder lacks these weights, or they do not fit the config.
    """
    files, translator = OriginalFolder(fetch(folder)), Translator(config)
    weights = files.read_tokenizer(ema)
    # The original's num_classes includes the null class.
    num_classes = translator.get("num_classes", len(numbered_classes(weights)) + 1) - 1
    return files.load_into(Tokenizer(*_tokenizer_config(translator), num_classes), weights)


def load_original_prior(folder: PathLike, config: Mapping[Any, Any], *, ema: bool = False) -> Prior:
    """Load a prior from a checkpoint of the original project.

    Args:
        folder: The checkpoint folder of either stage, either local or as `hf://OWNER/REPO/FOLDER`.
        config: The config that it was trained with, as `load_config` returns it.
        ema: Whether to load the EMA weights instead of the raw ones.

    Returns:
        The prior, in eval mode.

    Raises:
        UserError: If the folder lacks these weights, or they do not fit the config.
    """
    files, translator = OriginalFolder(fetch(folder)), Translator(config)
    layout = TokenLayout.of(*_tokenizer_config(translator))
    weights = files.read("prior", ema)
    prior = Prior(load_config(PriorConfig, translator.prior()), layout, len(numbered_classes(weights)))
    return files.load_into(prior, weights)
