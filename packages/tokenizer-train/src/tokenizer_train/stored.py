"""Loading trained models from runs, checkpoints and exports."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from tokenizer_train.config import PATH_KEYS, PriorTrainConfig, TrainConfig
from tokenizer_train.models.config import QUANTIZERS, PriorConfig, TokenizerConfig
from tokenizer_train.models.generator import ImageGenerator
from tokenizer_train.models.prior import Prior
from tokenizer_train.models.tokenizer import Tokenizer
from tokenizer_train.original.checkpoints import is_original
from trainkeel.commands import Weights, untrusted_code
from trainkeel.config import load_config, to_dict
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.vision.commands import ImageModel

PACKAGE = "tokenizer-train"
PARTS = ("tokenizer", "prior")
M = TypeVar("M", bound=nn.Module)


def describe(
    stage: int,
    tokenizer: Tokenizer,
    tokenizer_classes: Sequence[str],
    prior: Prior | None = None,
    prior_classes: Sequence[str] = (),
    preset: str | None = None,
) -> dict[str, Any]:
    """Return the metadata that a checkpoint needs, besides the weights, to rebuild its networks."""
    info: dict[str, Any] = {"package": PACKAGE, "version": Stored.version, "stage": stage, "preset": preset}
    info["tokenizer"] = {
        "config": to_dict(tokenizer.config),
        "shape": tokenizer.shape,
        "classes": list(tokenizer_classes),
    }
    if prior is not None:
        info["prior"] = {"config": to_dict(prior.config), "classes": list(prior_classes)}
    return info


class Stored(ImageModel[TrainConfig | PriorTrainConfig]):
    """A verified checkpoint or export of this package."""

    package = PACKAGE
    schemas = (TrainConfig, PriorTrainConfig)
    trained_parts = PARTS
    path_keys = PATH_KEYS

    def refuse_foreign(self) -> None:
        if is_original(self.path):
            raise UserError(f"{self.path} looks like a checkpoint of the original; convert it with `{PACKAGE} import`")

    @property
    def has_prior(self) -> bool:
        return "prior" in self.info

    def classes(self, part: str) -> tuple[str, ...]:
        """Return the names of the classes that "tokenizer" or "prior" was trained on."""
        return tuple(self.info[part]["classes"])

    def tokenizer(self) -> Tokenizer:
        """Load the tokenizer, in eval mode."""
        metadata = self.info["tokenizer"]
        config = load_config(TokenizerConfig, metadata["config"])
        if config.quantizer not in QUANTIZERS and not self.allow_code:
            raise untrusted_code(self.path, f"model.quantizer={config.quantizer}")
        return self._load_part("tokenizer", Tokenizer, config, tuple(metadata["shape"]), len(metadata["classes"]))

    def unlabelled_tokenizer(self) -> Tokenizer:
        """Load the tokenizer for a command that gives it no labels."""
        tokenizer = self.tokenizer()
        if self.info["stage"] == 1:  # The config of stage 2 does not say how the tokenizer was trained.
            self.require_null_class(tokenizer.config.condition == "label" and tokenizer.num_classes > 0)
        return tokenizer

    def generator(self, setting: str | None = None) -> ImageGenerator:
        """Load the prior and its tokenizer, in eval mode. `setting` is a sampling shorthand."""
        if not self.has_prior:
            raise UserError(f"{self.path} holds a tokenizer but no prior; make one with train-prior --from {self.path}")
        replaced = {key for key in self.changed if key.startswith("sampling.") and not key.endswith(("top_k", "top_p"))}
        if setting and replaced:
            raise UserError(f"--setting {setting} would replace {min(replaced)}; give one or the other")
        tokenizer, classes = self.tokenizer(), self.classes("prior")
        config = load_config(PriorConfig, self.info["prior"]["config"])
        prior = self._load_part("prior", Prior, config, tokenizer.layout, len(classes))
        if self.config.label_dropout == 1:  # This prior has never seen a label, so it knows only the null class.
            classes = ()
        return ImageGenerator(tokenizer, prior, classes, self.config.sampling.with_setting(setting)).eval()

    def _load_part(self, part: str, network: type[M], *arguments: Any) -> M:
        with torch.random.fork_rng(devices=[]):  # Initialising the weights must not advance the caller's generator.
            model = network(*arguments)
        model.load_state_dict(self.read(part))
        return model.eval()


def load_model(
    path: PathLike,
    *,
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    device: str | torch.device = "cpu",
    allow_code: bool = False,
) -> Tokenizer | ImageGenerator:
    """Load a trained model, in eval mode.

    Args:
        path: A run, a checkpoint or an export.
        checkpoint: "best" (the last, if the run ranks none), "last", or a step.
        weights: "ema" or "raw". "auto" takes the EMA weights where there are any.
        device: The device to put it on.
        allow_code: Whether to import a quantizer that the model's config names as `module:factory`.

    Returns:
        A `Tokenizer` if `path` is from `train`, or an `ImageGenerator` if it is from `train_prior`.

    Raises:
        UserError: If `path` holds no model of this package, or fails verification.
    """
    stored = Stored(path, checkpoint, weights, allow_code=allow_code)
    model = stored.tokenizer() if stored.info["stage"] == 1 else stored.generator()
    return model.to(device)
