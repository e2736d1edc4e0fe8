"""Trained models on disk: runs, checkpoints and exports."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from tokenizer_train.config import PriorTrainConfig, TrainConfig
from tokenizer_train.configure import PATH_KEYS
from tokenizer_train.models.config import PriorConfig, TokenizerConfig
from tokenizer_train.models.generator import ImageGenerator
from tokenizer_train.models.prior import Prior
from tokenizer_train.models.tokenizer import Tokenizer
from trainkeel.commands import Weights
from trainkeel.config import load_config, to_dict
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.vision.commands import ImageModel

PACKAGE = "tokenizer-train"
PARTS = ("tokenizer", "prior")
M = TypeVar("M", bound=nn.Module)
# What `eval` may override; any other key would do nothing.
EVAL_KEYS = ("data.", "eval.", "sampling.", "tokens.source", "tokens.eval_source", "run.seed")


def describe(
    stage: int,
    tokenizer: Tokenizer,
    tokenizer_classes: Sequence[str],
    prior: Prior | None = None,
    prior_classes: Sequence[str] = (),
    preset: str | None = None,
) -> dict[str, Any]:
    """What a checkpoint needs, besides weights, to build its networks again."""
    about = {"config": to_dict(tokenizer.config), "shape": tokenizer.shape, "classes": list(tokenizer_classes)}
    info = {"package": PACKAGE, "version": Stored.version, "stage": stage, "preset": preset, "tokenizer": about}
    return info | ({"prior": {"config": to_dict(prior.config), "classes": list(prior_classes)}} if prior else {})


class Stored(ImageModel[TrainConfig | PriorTrainConfig]):
    """A verified checkpoint or export of this package."""

    package, schemas, trained_parts, path_keys = PACKAGE, (TrainConfig, PriorTrainConfig), PARTS, PATH_KEYS

    def refuse_foreign(self) -> None:
        if (self.path / "model.safetensors").exists():
            raise UserError(f"{self.path} looks like a checkpoint of the original; convert it with `{PACKAGE} import`")

    @property
    def has_prior(self) -> bool:
        return "prior" in self.info

    def classes(self, part: str) -> tuple[str, ...]:
        return tuple(self.info[part]["classes"])

    def tokenizer(self) -> Tokenizer:
        about = self.info["tokenizer"]
        config, shape = load_config(TokenizerConfig, about["config"]), tuple(about["shape"])
        with torch.random.fork_rng(devices=[]):  # Loading leaves the caller's generator alone.
            return self._loaded(Tokenizer(config, shape, len(about["classes"])), "tokenizer")

    def generator(self, setting: str | None = None) -> ImageGenerator:
        if not self.has_prior:
            raise UserError(f"{self.path} holds a tokenizer but no prior; make one with train-prior --from {self.path}")
        replaced = {key for key in self.changed if key.startswith("sampling.") and not key.endswith(("top_k", "top_p"))}
        if setting and replaced:
            raise UserError(f"--setting {setting} would replace {min(replaced)}; give one or the other")
        tokenizer, config = self.tokenizer(), load_config(PriorConfig, self.info["prior"]["config"])
        with torch.random.fork_rng(devices=[]):
            prior = self._loaded(Prior(config, tokenizer.layout, len(self.classes("prior"))), "prior")
        classes = self.classes("prior") if self.config.label_dropout < 1 else ()  # Else it never saw a label.
        return ImageGenerator(tokenizer, prior, classes, self.config.sampling.with_setting(setting)).eval()

    def _loaded(self, model: M, part: str) -> M:
        model.load_state_dict(self.read(part))
        return model.eval()


def load_model(
    path: PathLike, *, checkpoint: str | int = "best", weights: Weights = "auto", device: str | torch.device = "cpu"
) -> Tokenizer | ImageGenerator:
    """The model of a run or an export, in eval mode: a `Tokenizer` from stage 1, an `ImageGenerator` from stage 2.

    Args:
        checkpoint: `best` (the last, if the run ranks none), `last`, or a step.
        weights: `auto` takes the EMA where there is one.
    """
    stored = Stored(path, checkpoint, weights)
    model = stored.tokenizer() if stored.info["stage"] == 1 else stored.generator()
    return model.to(device)


def export(path: PathLike, out: PathLike, *, checkpoint: str | int = "best", weights: Weights = "auto") -> Path:
    """Write a model's weights and config, without optimizers or history, into the folder `out`."""
    stored = Stored(path, checkpoint, weights)
    return stored.export(out, [part for part in PARTS if part in stored.info])
