"""What the trainers of both stages share."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenizer_train.config import StageConfig
from tokenizer_train.models.tokenizer import Tokenizer
from tokenizer_train.training.updater import Updater
from trainkeel.errors import UserError
from trainkeel.torch import Batches, Runtime, gradient_norms
from trainkeel.training import Trainer

log = logging.getLogger(__name__)


class Stage(Trainer):
    batches: Batches | None = None

    def __init__(self, config: StageConfig, runtime: Runtime) -> None:
        self.ranks = self.runtime = runtime
        self.chunk = runtime.share(config.batch_size, parts=config.accumulation) // config.accumulation
        self.initialised_anew: dict[str, list[str]] = {}
        self._common = config

    def results(self, folder: Path | None) -> Mapping[str, Any]:
        return {"initialised_anew": self.initialised_anew} if self.initialised_anew else {}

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
