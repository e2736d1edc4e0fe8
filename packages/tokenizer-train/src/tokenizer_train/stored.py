"""Trained models on disk: runs, checkpoints and exports."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from tokenizer_train.config import PriorTrainConfig, TrainConfig
from tokenizer_train.configure import Overrides, inherited_data, named_keys, with_absolute_paths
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
# What the commands on a trained model may override; any other key would do nothing.
MACHINE_KEYS = ("eval.batch_size", "run.device", "run.precision")
EVAL_KEYS = ("data.", "eval.", "sampling.", "tokens.file", "tokens.eval_file", "run.seed")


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


def fingerprint(model: nn.Module | Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted((model.state_dict() if isinstance(model, nn.Module) else model).items()):
        digest.update(tensor.detach().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:32]


class Stored:
    """A verified checkpoint or export of this package, with its config as changed by `overrides`.

    Attributes:
        named, changed: The keys that the overrides name, and those whose values they changed.
    """

    def __init__(
        self,
        path: PathLike,
        checkpoint: str | int = "best",
        weights: Weights = "auto",
        overrides: Overrides = (),
        allowed: Sequence[str] = (),
    ) -> None:
        self.path, self.weights = Path(path).expanduser(), weights
        if (self.path / "model.safetensors").exists():
            raise UserError(f"{path} looks like a checkpoint of the original; convert it with `{PACKAGE} import`")
        self.checkpoint = open_checkpoint(self.path, checkpoint)
        self.info = self.checkpoint.about.get("info", {})
        if self.info.get("package") != PACKAGE:
            raise UserError(f"{path} was not made by {PACKAGE}")
        if weights not in ("auto", "ema", "raw"):
            raise UserError(f"weights: expected auto, ema or raw, got {weights!r}")
        if weights not in ("auto", self.weights_used):
            raise UserError(f"{path} holds only {self.weights_used} weights; leave out --weights")
        schema: Any = TrainConfig if self.info["stage"] == 1 else PriorTrainConfig
        # What the training machine resolved does not bind this one.
        machine = {"run.device": "auto", "run.precision": "auto", "data.workers": "auto"}
        saved, self.named = self.checkpoint.about["config"], named_keys(overrides)
        before, config = (load_config(schema, saved, machine, overrides=given) for given in ((), overrides))
        old, new = flatten(to_dict(before)), flatten(to_dict(config))
        self.changed, allowed = {key for key in new if old.get(key) != new[key]}, (*allowed, *MACHINE_KEYS)
        if idle := sorted(key for key in self.changed if not key.startswith(allowed)):
            raise UserError(f"{idle[0]} cannot change in this command; only {', '.join(allowed)} can")
        saved = saved | {"data": inherited_data(saved["data"], "data.source" in self.changed)}
        config = load_config(schema, saved, machine, overrides=overrides)
        self.config: TrainConfig | PriorTrainConfig = with_absolute_paths(config)

    @property
    def weights_used(self) -> str:
        """ema or raw, for the network that its stage trained."""
        part = "tokenizer" if self.info["stage"] == 1 else "prior"
        return "ema" if self.part_name(part) != part else str(self.info.get("weights", "raw"))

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
            if name and is_factory(name) and name.partition(":")[0] != "sample" and key not in self.named:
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
        replaced = {key for key in self.changed if key.startswith("sampling.") and not key.endswith(("top_k", "top_p"))}
        if setting and replaced:
            raise UserError(f"--setting {setting} would replace {min(replaced)}; give one or the other")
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
    return write_export(
        out, state, config=to_dict(config), info=stored.info | {"weights": stored.weights_used}, **about
    )
