"""A prior together with the tokenizer whose tokens it draws."""

from typing import Any

from torch import Tensor, nn

from tokenizer_train.models.guidance import SamplingConfig
from tokenizer_train.models.prior import Prior
from tokenizer_train.models.tokenizer import Tokenizer


class ImageGenerator(nn.Module):
    """Labels to new images. `classes` names the labels, and `sampling` holds the settings that it was saved with."""

    def __init__(
        self, tokenizer: Tokenizer, prior: Prior, classes: tuple[str, ...] = (), sampling: SamplingConfig | None = None
    ) -> None:
        super().__init__()
        self.tokenizer, self.prior = tokenizer, prior
        self.classes, self.sampling = classes, sampling or SamplingConfig()

    def sample_tokens(self, labels: Tensor, **options: Any) -> Tensor:
        """Token rows [B, L] for labels [B]. `options` are those of `Prior.sample`, and replace the saved settings."""
        return self.prior.sample(labels, **self.sampling.options() | options)

    def sample(self, labels: Tensor, **options: Any) -> Tensor:
        """Images [B, C, H, W] in [−1, 1], with the options of `sample_tokens`."""
        tokens = self.sample_tokens(labels, **options)
        return self.tokenizer.decode(tokens, labels.to(tokens.device)).clamp(-1, 1)
