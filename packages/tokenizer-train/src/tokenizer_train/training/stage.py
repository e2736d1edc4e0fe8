"""What the trainers of both stages share."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tokenizer_train.config import StageConfig
from tokenizer_train.models.tokenizer import Tokenizer
from tokenizer_train.training.updater import Updater
from trainkeel.errors import UserError
from trainkeel.loop import Trainer
from trainkeel.torch import Batches, Runtime, gradient_norms
from trainkeel.vision import ImageData, to_pixels

log = logging.getLogger(__name__)


class Stage(Trainer):
    batches: Batches | None = None

    def __init__(self, config: StageConfig, runtime: Runtime) -> None:
        self.ranks = self.runtime = runtime
        self.chunk = runtime.share(config.batch_size, parts=config.accumulation) // config.accumulation
        self.initialised_anew: dict[str, list[str]] = {}
        self._common = config

    def check_sampling(self, tokenizer: Tokenizer) -> None:
        """Now, and not at the first evaluation."""
        if self._common.label_dropout == 0 and self._common.sampling.guidance not in (0, 1):
            log.warning("label_dropout=0 leaves the null class untrained, and sampling.guidance needs it")
        if self._common.sampling.prologue_guidance is not None and not tokenizer.config.has_prologue:
            raise UserError(
                f"sampling.prologue_guidance is set, but a {tokenizer.config.variant} tokenizer has no prologue"
            )

    def drop_labels(self, labels: Tensor, null: int) -> Tensor:
        """Missing labels, and a random share of the others, as the null class."""
        dropped = torch.rand(labels.shape, device=labels.device) < self._common.label_dropout
        return labels.masked_fill(dropped | (labels < 0), null)

    def hidden_rows(self, tokens: Tensor) -> Tensor | None:
        share = self._common.visual_dropout
        return torch.rand(len(tokens), device=tokens.device) < share if share else None

    def update(self, updater: Updater[Any], count: int, step: int) -> dict[str, Any]:
        every = self._common.gradient_norms_every
        norms = gradient_norms(updater.model) if every and step % every == 0 else {}
        return updater.update(count) | {f"gradient_norm/{updater.name}/{key}": norm for key, norm in norms.items()}

    def close(self) -> None:
        if self.batches:
            self.batches.close()


def mean_of(chunks: list[dict[str, Tensor]]) -> dict[str, Any]:
    """The values of a step from those of its accumulation chunks."""
    if len(chunks) == 1:
        return dict(chunks[0])
    return {name: torch.stack([chunk[name].detach() for chunk in chunks]).mean() for name in chunks[0]}


def data_identity(data: ImageData) -> Mapping[str, str]:
    """What a run's data must keep; the settings come first, so that a refusal names the one that changed."""
    config = data.config
    held_out = {"data.eval_fraction": str(config.eval_fraction), "data.eval_source": ""}
    if config.eval_source is not None:  # Scores on another set could not be ranked with those so far.
        ends = data.validation.load_batch(np.array([0, len(data.validation) - 1]))["images"]
        digest = hashlib.sha256(to_pixels(ends).tobytes()).hexdigest()[:16]
        held_out = {"data.eval_source": f"{len(data.validation)}-{digest}"}
    shape = {"data.image_size": str(data.train.shape[1:]), "data.channels": str(data.train.shape[0])}
    scale = str([float(limit) for limit in data.train.intensity_range])
    return shape | held_out | {"data.source": data.fingerprint, "data.intensity_range": scale}


@contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    modes = {module: module.training for model in models for module in model.modules()}  # Frozen parts differ.
    for model in models:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
