"""What the trainers of both stages share: label dropout, and logging a weight update."""

import logging
from typing import Any

import torch
from torch import Tensor

from tokenizer_train.config import StageConfig
from tokenizer_train.models.tokenizer import Tokenizer
from tokenizer_train.training.updater import Updater
from trainkeel.errors import UserError
from trainkeel.torch import BatchTrainer, Runtime, gradient_norms

log = logging.getLogger(__name__)


class Stage(BatchTrainer):
    """The base class of both stages' trainers."""

    def __init__(self, config: StageConfig, runtime: Runtime) -> None:
        super().__init__(runtime, config.batch_size, config.accumulation, config.run.seed)
        self._common = config

    def check_sampling(self, tokenizer: Tokenizer) -> None:
        """Check the `sampling.` keys before training starts, so that the first evaluation does not fail."""
        sampling = self._common.sampling
        if self._common.label_dropout == 0 and sampling.guidance not in (0, 1):
            log.warning("label_dropout=0 leaves the null class untrained, and sampling.guidance needs it")
        if sampling.prologue_guidance is not None and not tokenizer.config.has_prologue:
            raise UserError(
                f"sampling.prologue_guidance is set, but a {tokenizer.config.variant} tokenizer has no prologue"
            )

    def drop_labels(self, labels: Tensor, null: int) -> Tensor:
        """Replace missing labels, and a random share of the others, by the null class. Labels are [batch]."""
        dropped = torch.rand(labels.shape, device=labels.device) < self._common.label_dropout
        return labels.masked_fill(dropped | (labels < 0), null)

    def draw_visual_dropout(self, tokens: Tensor) -> Tensor | None:
        """Draw which examples hide their visual tokens from the prior, as a mask [batch]. Return None if none do."""
        share = self._common.visual_dropout
        return torch.rand(len(tokens), device=tokens.device) < share if share else None

    def update(self, updater: Updater[Any], count: int, step: int) -> dict[str, Any]:
        """Apply a network's update number `count` at this step, and return the values to log."""
        every = self._common.gradient_norms_every
        norms = gradient_norms(updater.model) if every and step % every == 0 else {}
        return updater.update(count) | {f"gradient_norm/{updater.name}/{key}": norm for key, norm in norms.items()}
