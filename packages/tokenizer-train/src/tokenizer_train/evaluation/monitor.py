"""The scores and pictures of an evaluation during training."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from tokenizer_train.analysis.plots import bar_figure
from tokenizer_train.config import StageConfig
from tokenizer_train.data.loader import Loader
from tokenizer_train.data.token_files import TokenSet
from tokenizer_train.evaluation.images import balanced_labels, reconstruct_batches, sample_batches
from tokenizer_train.evaluation.likelihood import bit_scores, bits_by_step
from tokenizer_train.evaluation.tokens import encode_and_score
from tokenizer_train.models.generator import ImageGenerator
from tokenizer_train.models.tokenizer import Tokenizer
from trainkeel.errors import UserError
from trainkeel.logs import Image
from trainkeel.torch import Runtime
from trainkeel.vision import ImageSet, image_grid
from trainkeel.vision.commands import pairs_in_rows
from trainkeel.vision.data import Subset
from trainkeel.vision.fidelity import Scorer

CLASSES_SHOWN = 10


class Monitor:
    """Runs the evaluations of a training run.

    Args:
        config: The run's config.
        runtime: The device and the ranks.
        images: The held-out images, or None if a prior trains on a token file.
        shape: The shape of an image, (C, H, W).
        reference: The reference of the FID, if it is not `images`.
    """

    def __init__(
        self,
        config: StageConfig,
        runtime: Runtime,
        images: ImageSet | None,
        shape: tuple[int, int, int],
        reference: str | None,
    ) -> None:
        self.config, self.runtime, self.images = config, runtime, images
        self.loader = Loader.of(config, runtime, images)
        self.scorer: Scorer | None = None
        if config.eval.fid_in_training:
            if config.eval.features is None or not (reference or images):
                raise UserError(
                    "eval.fid_in_training needs eval.features and, with tokens.source, eval.sample_reference"
                )
            self.scorer = Scorer(config.eval.features, runtime, config.eval.feature_weights, config.eval.batch_size)
            # The reference is read now, so that a bad one is reported before training starts.
            self._reference = self.scorer.of_source(reference or images, shape[1:])

    def modes(self, tokenizer: bool, prior: bool) -> dict[str, Literal["min", "max"]]:
        """Say, for each metric that may rank checkpoints, whether lower or higher is better."""
        modes: dict[str, Literal["min", "max"]] = {"eval/fid": "min"} if self.scorer else {}
        if tokenizer:
            modes |= {"eval/psnr": "max", "eval/ssim": "max", "eval/mse": "min", "eval/codebook_usage": "max"}
        if prior:
            modes |= {"eval/bits_per_token": "min", "eval/bits_per_image": "min"}
        return modes

    def tokenizer(self, tokenizer: Tokenizer, companion: ImageGenerator | None = None) -> dict[str, Any]:
        """Return the scores and pictures of a tokenizer, and of its companion prior if it has one."""
        assert self.images is not None
        images, shown = Subset(self.images, self.config.eval.images), self.config.eval.shown
        encoded = encode_and_score(tokenizer, images, self.loader)
        values: dict[str, Any] = {f"eval/{name}": x for name, x in (encoded.scores | encoded.usage()).items()}
        batches = reconstruct_batches(tokenizer, images, self.loader)
        values |= self._fid("reconstructions", (pairs[:, 1] for pairs in batches))
        if shown and self.runtime.is_main:
            one_batch = Loader(self.runtime, 2 * shown)
            pairs = next(reconstruct_batches(tokenizer, Subset(self.images, 2 * shown), one_batch))
            columns = min(shown, len(pairs))
            values["reconstructions"] = Image(image_grid(pairs_in_rows(pairs.cpu().numpy(), columns), columns))
            values |= encoded.plots()
        if companion is not None:
            values |= self._prior(companion, TokenSet(images.name, encoded.rows, tokenizer.layout.length))
        return values

    def prior(self, generator: ImageGenerator, tokens: TokenSet) -> dict[str, Any]:
        """Return the scores and pictures of a prior, on the held-out `tokens`."""
        labels = balanced_labels(generator, self.config.eval.samples)
        samples = sample_batches(generator, labels, self.config.run.seed, self.loader)  # Only the FID draws them.
        return self._prior(generator, tokens) | self._fid("samples", samples)

    def _prior(self, generator: ImageGenerator, tokens: TokenSet) -> dict[str, Any]:
        config, layout = self.config, generator.prior.layout
        bits = bits_by_step(generator, Subset(tokens, config.eval.images), Loader.of(config, self.runtime))
        values: dict[str, Any] = {f"eval/{name}": x for name, x in bit_scores(bits, layout).items()}
        if config.eval.shown and self.runtime.is_main:
            values |= self._sample_grid(generator)
            figure = bar_figure({"prior": bits}, "The prior's cross-entropy", "bits", np.log2(layout.visual_codes))
            values["entropy/prior"] = Image(figure)
        return values

    def _sample_grid(self, generator: ImageGenerator) -> dict[str, Image]:
        """Draw a row of samples for each of some evenly spread classes, or four rows if there are no classes."""
        shown, classes = self.config.eval.shown, len(generator.classes)
        if classes:
            rows = min(classes, CLASSES_SHOWN)
            labels = (torch.arange(rows) * classes // rows).repeat_interleave(shown)
        else:
            labels = balanced_labels(generator, 4 * shown)
        (images,) = sample_batches(generator, labels, self.config.run.seed, Loader(self.runtime, len(labels)))
        name = "samples, a class in each row" if classes else "samples"
        return {name: Image(image_grid(images.cpu().numpy(), shown))}

    def _fid(self, name: str, batches: Iterator[Tensor]) -> dict[str, float]:
        if self.scorer is None:
            return {}
        return {"eval/fid": self.scorer.distance(self.scorer.of_batches(name, batches), self._reference)}
