"""The `eval` command, which scores a trained model on its test images."""

import dataclasses
import logging
from functools import partial
from typing import Any

import numpy as np

from tokenizer_train.config import LossConfig, PriorTrainConfig, TrainConfig
from tokenizer_train.data.encoding import encode_rows
from tokenizer_train.data.images import fit_to_model, stored_data
from tokenizer_train.data.loader import Loader
from tokenizer_train.data.token_cache import file_tokens, open_token_files
from tokenizer_train.data.token_files import TokenSet
from tokenizer_train.evaluation.images import balanced_labels, reconstruct_batches, sample_batches
from tokenizer_train.evaluation.likelihood import baseline_bits, bit_scores, bits_by_step, with_other_prologues
from tokenizer_train.evaluation.tokens import encode_and_score
from tokenizer_train.models.generator import ImageGenerator
from tokenizer_train.models.tokenizer import Tokenizer
from tokenizer_train.stored import Stored
from tokenizer_train.training.perceptual import PerceptualLoss
from trainkeel.commands import Weights
from trainkeel.config import Overrides, refuse_idle
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.notebook import as_table
from trainkeel.scopes import restores_settings
from trainkeel.vision import ImageSet
from trainkeel.vision.commands import check_scored_split, class_scores, fid_scores, open_scorer, score_samples
from trainkeel.vision.data import Subset

log = logging.getLogger(__name__)
# The keys that `eval` may override. Any other key would have no effect.
EVAL_KEYS = ("data.", "eval.", "sampling.", "tokens.source", "tokens.eval_source", "run.seed")
NO_BASELINES = {"unigram_bits_per_token": None, "bigram_bits_per_token": None, "baselines_fitted_on": None}


@restores_settings
def evaluate(
    path: PathLike,
    *,
    data: object | None = None,
    split: str = "test",
    setting: str | None = None,
    overrides: Overrides = (),
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    allow_code: bool = False,
) -> dict[str, Any]:
    """Score a tokenizer, a prior, or a tokenizer and its companion prior.

    Args:
        path: A run, a checkpoint or an export.
        data: Images in memory, which replace `data.source`.
        split: "test" or "validation". "test" is the source's own test set if it has one, else the held-out images.
        setting: A sampling shorthand, as for `sample`.
        overrides: Values for `data.`, `eval.` and `sampling.` keys, token files, or the device, precision and seed.
        checkpoint: "best" (the last, if the run ranks none), "last", or a step.
        weights: "ema" or "raw". "auto" takes the EMA weights where there are any.
        allow_code: Whether to import a `module:factory` that the model's config names.

    Returns:
        The scores by name, such as `psnr` for a tokenizer and `bits_per_token` for a prior. The manual defines them.

    Raises:
        UserError: If the model or the data cannot be read, or an override would have no effect.
    """
    check_scored_split(split)
    stored = Stored(path, checkpoint, weights, overrides, EVAL_KEYS, allow_code)
    _check_keys(stored, setting)
    evaluation = _Evaluation(stored, data, split)
    results: dict[str, Any] = {"step": stored.checkpoint.step, "weights": stored.weights_used}
    if stored.info["stage"] == 1:
        results |= evaluation.score_tokenizer(stored.tokenizer().to(evaluation.runtime.device))
    if stored.has_prior:
        results |= evaluation.score_prior(stored.generator(setting).to(evaluation.runtime.device))
    return as_table(results)


def _check_keys(stored: Stored, setting: str | None) -> None:
    """Refuse code that the caller has not allowed, and overrides that would have no effect."""
    may_name_code = ["eval.features", "eval.sample_reference"]
    if stored.stage == 1:
        may_name_code.append("eval.reconstruction_reference")
    stored.refuse_unnamed_code(may_name_code)
    stored.refuse_fid_keys_without(stored.config.eval.features)
    in_training = ["eval.images", "eval.shown", "eval.fid_in_training"]
    refuse_idle(stored.changed, in_training, "after training; here, set eval.test_images or eval.features")
    if not stored.has_prior:
        for_priors = ["--setting", "sampling", "eval.samples", "eval.sample_reference", "eval.fit_images"]
        given = [*stored.changed, "--setting"] if setting else stored.changed
        refuse_idle(given, for_priors, "on a tokenizer without a prior")


class _Evaluation:
    """Opens the images or token files of one `eval` call, and scores the networks on them."""

    def __init__(self, stored: Stored, data: object | None, split: str) -> None:
        self.config = config = stored.config
        self.runtime = stored.runtime()
        # Tokens come from the files that the prior trained on, unless the caller names images and no files.
        names_images = data is not None or bool(stored.changed & {"data.source", "data.eval_source"})
        names_files = bool(stored.named & {"tokens.source", "tokens.eval_source"})
        self.files = []
        if isinstance(config, PriorTrainConfig) and (names_files or not names_images):
            self.files = open_token_files(config.tokens, stored.tokenizer(), stored.classes("prior"))
        if self.files and not config.eval.samples:  # Only the scores of samples would need images.
            return
        try:
            opened = stored_data(stored, "prior" if stored.has_prior else "tokenizer", data)
        except UserError as error:
            advice = "; set data.source to the images of tokens.source, or eval.samples=0" if self.files else ""
            raise UserError(f"{error}{advice}") from error
        self.test = getattr(opened, split)
        # The images on which baselines are fitted. None if only the scored images exist, which would flatter them.
        self.fitted = stored.images_to_fit(opened, self.test) if stored.has_prior else None
        if self.fitted is not None:
            fit_to_model(self.fitted, stored, "prior")
        self.loader = Loader.of(config, self.runtime, opened.train)
        self.scorer = open_scorer(config.eval, self.runtime)

    def score_tokenizer(self, tokenizer: Tokenizer) -> dict[str, Any]:
        assert isinstance(self.config, TrainConfig)
        settings = self.config.eval
        images = Subset(self.test, settings.test_images)
        encoded = encode_and_score(tokenizer, images, self.loader)
        results = {"data": images.name, "images": len(images), **encoded.scores, **encoded.usage()}
        if settings.perceptual:
            results |= self._perceptual(tokenizer, images, settings.perceptual)
        if self.scorer is not None:
            outputs = (pairs[:, 1] for pairs in reconstruct_batches(tokenizer, images, self.loader))
            reference = settings.reconstruction_reference
            results["reconstruction_fid"] = fid_scores(self.scorer, "reconstructions", outputs, reference, self.test)
        return results

    def _perceptual(self, tokenizer: Tokenizer, images: Subset, network: str) -> dict[str, Any]:
        loss = PerceptualLoss(LossConfig(perceptual_network=network), tokenizer.shape).to(self.runtime.device)
        batches = reconstruct_batches(tokenizer, images, self.loader)
        total = sum(float(loss(pairs[:, 1], pairs[:, 0])) * len(pairs) for pairs in batches)
        return {"perceptual_distance": sum(self.runtime.gather(total)) / len(images), "perceptual_network": network}

    def score_prior(self, generator: ImageGenerator) -> dict[str, Any]:
        config, tokenizer = self.config, generator.tokenizer
        layout = tokenizer.layout
        train: TokenSet | None = None
        if self.files:
            train, test = file_tokens(self.files, config.data.eval_fraction, generator.prior)
            if self.files[0].fingerprint == self.files[-1].fingerprint and test.indices is None:
                train = None  # No rows are held out, so there are none to fit the baselines on.
            scored = Subset(test, config.eval.test_images).indices
            test = dataclasses.replace(test, indices=scored if test.indices is None else test.indices[scored])
        else:
            if self.fitted is not None:
                train = self._tokens(tokenizer, self.fitted, config.eval.fit_images)
            test = self._tokens(tokenizer, self.test, config.eval.test_images)

        def bits(tokens: TokenSet) -> dict[str, float]:
            found = bits_by_step(generator, tokens, Loader.of(config, self.runtime))
            return bit_scores(found, layout)

        results: dict[str, Any] = {"data": test.name, "images": len(test), **bits(test)}
        if layout.prologue_length:
            swapped = bits(with_other_prologues(test, layout))
            results["visual_bits_with_another_prologue"] = swapped["visual_bits_per_image"]
        results |= self._baselines(tokenizer, train, test)
        return results | (self._samples(generator) if config.eval.samples else {})

    def _baselines(self, tokenizer: Tokenizer, train: TokenSet | None, test: TokenSet) -> dict[str, Any]:
        if train is None:
            log.warning(
                "the baselines and real_class_accuracy are left out: they need training images besides those scored;"
                " name the training images as data.source and the others as data.eval_source"
            )
            return NO_BASELINES
        fitted = Subset(train, self.config.eval.fit_images)
        train_rows, test_rows = [part.load_batch(np.arange(len(part)))["tokens"] for part in (fitted, test)]
        columns = None if tokenizer.config.variant == "1d" else tokenizer.grid[1] * tokenizer.config.codes_per_patch
        return baseline_bits(train_rows, test_rows, tokenizer.layout, columns) | {"baselines_fitted_on": train.name}

    def _tokens(self, tokenizer: Tokenizer, images: ImageSet, limit: int | None = None) -> TokenSet:
        rows = encode_rows(tokenizer, images, "center", self.loader, limit=limit)
        return TokenSet(images.name, np.concatenate(list(rows)), tokenizer.layout.length)

    def _samples(self, generator: ImageGenerator) -> dict[str, Any]:
        config, runtime = self.config, self.runtime
        labels = balanced_labels(generator, config.eval.samples)
        images = sample_batches(generator, labels, config.run.seed, self.loader)
        by_class = partial(class_scores, labels=labels.numpy()) if generator.classes else None
        workers = self.loader.workers
        scores = score_samples(images, self.fitted, self.test, config.eval, runtime, workers, self.scorer, by_class)
        return {"samples": len(labels), "sampling": dataclasses.asdict(generator.sampling)} | scores
