"""Trained models on disk: runs, checkpoints and exports."""

import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from tokenizer_train.config import PriorTrainConfig, TrainConfig
from tokenizer_train.configure import Overrides, named_keys
from tokenizer_train.models.config import PriorConfig, TokenizerConfig
from tokenizer_train.models.generator import ImageGenerator
from tokenizer_train.models.prior import Prior
from tokenizer_train.models.tokenizer import Tokenizer
from trainkeel.checkpoints import open_checkpoint, write_export
from trainkeel.config import flatten, load_config, to_dict
from trainkeel.errors import UserError
from trainkeel.factories import is_factory
from trainkeel.files import PathLike
from trainkeel.torch import Runtime

PACKAGE = "tokenizer-train"
Weights = Literal["auto", "ema", "raw"]
M = TypeVar("M", bound=nn.Module)
# What a command on a trained model may override; any other key would do nothing.
READING_KEYS = ("data.", "eval.", "sampling.", "tokens.", "run.device", "run.precision", "run.seed")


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
    info = {"package": PACKAGE, "stage": stage, "preset": preset, "tokenizer": about}
    return info | ({"prior": {"config": to_dict(prior.config), "classes": list(prior_classes)}} if prior else {})


def fingerprint(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.detach().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:32]


class Stored:
    """A verified checkpoint or export of this package, with its config as changed by `overrides`.

    Attributes:
        changed: The keys whose values the overrides changed.
    """

    def __init__(
        self, path: PathLike, checkpoint: str | int = "best", weights: Weights = "auto", overrides: Overrides = ()
    ) -> None:
        self.path, self.weights = Path(path), weights
        if (self.path / "model.safetensors").exists():
            raise UserError(f"{path} looks like a checkpoint of the original; convert it with `{PACKAGE} import`")
        self.checkpoint = open_checkpoint(path, checkpoint)
        self.info = self.checkpoint.about.get("info", {})
        if self.info.get("package") != PACKAGE:
            raise UserError(f"{path} was not made by {PACKAGE}")
        if weights == "ema" and not any(part.endswith("_ema") for part in self.checkpoint.about["parts"]):
            raise UserError(f"{path} has no EMA weights of their own; leave out --weights")
        if weights not in ("auto", "ema", "raw"):
            raise UserError(f"weights: expected auto, ema or raw, got {weights!r}")
        schema: Any = TrainConfig if self.info["stage"] == 1 else PriorTrainConfig
        # What the training machine resolved does not bind this one.
        layers = (
            self.checkpoint.about["config"],
            {"run.device": "auto", "run.precision": "auto", "data.workers": "auto"},
        )
        self.config: TrainConfig | PriorTrainConfig = load_config(schema, *layers, overrides=overrides)
        before, after = flatten(to_dict(load_config(schema, *layers))), flatten(to_dict(self.config))
        self.changed = {key for key in after if before.get(key) != after[key]}
        if idle := sorted(key for key in self.changed if not key.startswith(READING_KEYS)):
            raise UserError(f"{idle[0]} cannot change in a trained model; only {', '.join(READING_KEYS)} can")
        self._named = named_keys(overrides)

    @property
    def has_prior(self) -> bool:
        return "prior" in self.info

    @property
    def intensity_range(self) -> tuple[float, float]:
        limits = self.config.data.intensity_range
        return (0.0, 255.0) if limits == "auto" else limits

    def classes(self, part: str) -> tuple[str, ...]:
        return tuple(self.info[part]["classes"])

    def refuse_unnamed_code(self, keys: Sequence[str]) -> None:
        """A stored config may come from anyone: code named at these keys runs only if the caller names it too."""
        values = flatten(to_dict(self.config))
        for key in keys:
            name = values[key]
            if name and is_factory(name) and name.partition(":")[0] != "sample" and key not in self._named:
                raise UserError(f"{self.path} names the code {name}; to let it run, add {key}={name}")

    def part_name(self, part: str) -> str:
        return f"{part}_ema" if self.weights != "raw" and f"{part}_ema" in self.checkpoint else part

    def read(self, part: str) -> dict[str, torch.Tensor]:
        return dict(self.checkpoint.read(self.part_name(part)))

    def tokenizer(self) -> Tokenizer:
        about = self.info["tokenizer"]
        config, shape = load_config(TokenizerConfig, about["config"]), tuple(about["shape"])
        with torch.random.fork_rng(devices=[]):  # Loading leaves the caller's generator alone.
            return self._loaded(Tokenizer(config, shape, len(about["classes"])), "tokenizer")

    def generator(self, setting: str | None = None) -> ImageGenerator:
        if not self.has_prior:
            raise UserError(f"{self.path} holds a tokenizer but no prior; make one with train-prior --from {self.path}")
        tokenizer, config = self.tokenizer(), load_config(PriorConfig, self.info["prior"]["config"])
        with torch.random.fork_rng(devices=[]):
            prior = self._loaded(Prior(config, tokenizer.layout, len(self.classes("prior"))), "prior")
        classes = self.classes("prior") if self.config.label_dropout < 1 else ()  # Else it never saw a label.
        return ImageGenerator(tokenizer, prior, classes, self.config.sampling.with_setting(setting)).eval()

    def runtime(self) -> Runtime:
        return Runtime(self.config.run)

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
    state = {part: stored.read(part) for part in ("tokenizer", "prior") if part in stored.info}
    config = dataclasses.replace(stored.config, run=dataclasses.replace(stored.config.run, init_from=None))
    about = {key: stored.checkpoint.about.get(key, {}) for key in ("step", "metrics", "identity")}
    return write_export(out, state, config=to_dict(config), info=stored.info, **about)
