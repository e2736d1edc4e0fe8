"""A prior together with the tokenizer that decodes its tokens."""

from typing import Any

from torch import Tensor, nn

from tokenizer_train.models.guidance import SamplingConfig
from tokenizer_train.models.prior import Prior
from tokenizer_train.models.tokenizer import Tokenizer


class ImageGenerator(nn.Module):
    """Generates images from class labels. `load_model` returns one for a run of `train-prior`.

    Args:
        tokenizer: The tokenizer that decodes the tokens.
        prior: The prior that samples them.
        classes: The name of each label.
        sampling: The default sampling settings.
    """

    def __init__(
        self, tokenizer: Tokenizer, prior: Prior, classes: tuple[str, ...] = (), sampling: SamplingConfig | None = None
    ) -> None:
        super().__init__()
        self.tokenizer, self.prior = tokenizer, prior
        self.classes, self.sampling = classes, sampling or SamplingConfig()

    def sample_tokens(self, labels: Tensor, **options: Any) -> Tensor:
        """Sample tokens without decoding them.

        Args:
            labels: The class of each sample, int64 [B].
            **options: Keyword arguments of `Prior.sample`, which replace the default settings.

        Returns:
            Token rows, int64 [B, L].
        """
        return self.prior.sample(labels, **self.sampling.options() | options)

    def sample(self, labels: Tensor, **options: Any) -> Tensor:
        """Sample images.

        Args:
            labels: The class of each sample, int64 [B].
            **options: Keyword arguments of `Prior.sample`, which replace the default settings.

        Returns:
            Images in [−1, 1], [B, C, H, W].
        """
        tokens = self.sample_tokens(labels, **options)
        return self.tokenizer.decode(tokens, labels.to(tokens.device)).clamp(-1, 1)
