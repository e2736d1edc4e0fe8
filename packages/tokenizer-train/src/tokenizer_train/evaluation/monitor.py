"""The scores and pictures of an evaluation during training."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from tokenizer_train.commands.reconstruct import reconstruct_batches
from tokenizer_train.commands.sample import balanced_labels, draw_images
from tokenizer_train.config import StageConfig
from tokenizer_train.data.token_files import TokenSet
from tokenizer_train.evaluation.likelihood import bit_scores, bits_by_step
from tokenizer_train.evaluation.plots import bar_figure
from tokenizer_train.evaluation.tokens import encode_and_score
from tokenizer_train.models.generator import ImageGenerator
from tokenizer_train.models.tokenizer import Tokenizer
from trainkeel.errors import UserError
from trainkeel.logs import Image
from trainkeel.torch import Runtime
from trainkeel.vision import ImageSet, image_grid
from trainkeel.vision.commands import pairs_in_rows
from trainkeel.vision.data import Subset, workers_for
from trainkeel.vision.fidelity import Scorer

CLASSES_SHOWN = 10


class Monitor:
    """Evaluates on the validation `images`, which are None when a prior trains on a token file."""

    def __init__(
        self,
        config: StageConfig,
        runtime: Runtime,
        images: ImageSet | None,
        shape: tuple[int, int, int],
        reference: str | None,
    ) -> None:
        self.config, self.runtime, self.images = config, runtime, images
        self.loading = config.eval.batch_size, workers_for(images, config.data.workers) if images else 0
        self.scorer: Scorer | None = None
        if config.eval.fid_in_training:
            if config.eval.features is None or not (reference or images):
                raise UserError(
                    "eval.fid_in_training needs eval.features and, with tokens.source, eval.sample_reference"
                )
            self.scorer = Scorer(config.eval.features, runtime, config.eval.feature_weights, config.eval.batch_size)
            self._reference = self.scorer.of_source(reference or images, shape[1:])  # A bad one is named now.

    def modes(self, tokenizer: bool, prior: bool) -> dict[str, Literal["min", "max"]]:
        modes: dict[str, Literal["min", "max"]] = {"eval/fid": "min"} if self.scorer else {}
        if tokenizer:
            modes |= {"eval/psnr": "max", "eval/ssim": "max", "eval/mse": "min", "eval/codebook_usage": "max"}
        if prior:
            modes |= {"eval/bits_per_token": "min", "eval/bits_per_image": "min"}
        return modes

    def tokenizer(self, tokenizer: Tokenizer, companion: ImageGenerator | None = None) -> dict[str, Any]:
        assert self.images is not None
        images, shown = Subset(self.images, self.config.eval.images), self.config.eval.shown
        encoded = encode_and_score(tokenizer, images, self.runtime, *self.loading)
        values: dict[str, Any] = {f"eval/{name}": x for name, x in (encoded.scores | encoded.usage()).items()}
        batches = reconstruct_batches(tokenizer, images, self.runtime, *self.loading)
        values |= self._fid("reconstructions", (pairs[:, 1] for pairs in batches))
        if shown and self.runtime.is_main:
            pairs = next(reconstruct_batches(tokenizer, Subset(self.images, 2 * shown), self.runtime, 2 * shown, 0))
            columns = min(shown, len(pairs))
            values["reconstructions"] = Image(image_grid(pairs_in_rows(pairs.cpu().numpy(), columns), columns))
            values |= encoded.plots()
        if companion is not None:
            values |= self._prior(companion, TokenSet(images.name, encoded.rows, tokenizer.layout.length))
        return values

    def prior(self, generator: ImageGenerator, tokens: TokenSet) -> dict[str, Any]:
        labels, config = balanced_labels(generator, self.config.eval.samples), self.config
        samples = draw_images(generator, labels, config.run.seed, config.eval.batch_size, self.runtime)
        return self._prior(generator, tokens) | self._fid("samples", samples)

    def _prior(self, generator: ImageGenerator, tokens: TokenSet) -> dict[str, Any]:
        config, prior, shown = self.config, generator.prior, self.config.eval.shown
        held_out = Subset(tokens, config.eval.images)
        bits = bits_by_step(prior, held_out, self.runtime, config.eval.batch_size, labelled=bool(generator.classes))
        values: dict[str, Any] = {f"eval/{name}": x for name, x in bit_scores(bits, prior.layout).items()}
        if shown and self.runtime.is_main:
            rows = min(len(generator.classes), CLASSES_SHOWN)
            labels = (torch.arange(rows) * len(generator.classes) // max(rows, 1)).repeat_interleave(shown)
            labels = labels if rows else balanced_labels(generator, 4 * shown)
            (images,) = draw_images(generator, labels, config.run.seed, len(labels), self.runtime)
            name = "samples, a class in each row" if rows else "samples"
            values[name] = Image(image_grid(images.cpu().numpy(), shown))
            figure = bar_figure(
                {"prior": bits}, "The prior's cross-entropy", "bits", np.log2(prior.layout.visual_codes)
            )
            values["entropy/prior"] = Image(figure)
        return values

    def _fid(self, name: str, batches: Iterator[Tensor]) -> dict[str, float]:
        if self.scorer is None:
            return {}
        return {"eval/fid": self.scorer.distance(self.scorer.of_batches(name, batches), self._reference)}
