"""Stage 2: training an autoregressive prior on the tokens of a frozen tokenizer."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizer_train.config import PriorTrainConfig
from tokenizer_train.data.encoding import encode_rows
from tokenizer_train.data.images import fit_to_model
from tokenizer_train.data.loader import Loader
from tokenizer_train.data.token_cache import file_tokens, open_token_files
from tokenizer_train.data.token_files import TokenSet
from tokenizer_train.evaluation.monitor import Monitor
from tokenizer_train.models.generator import ImageGenerator
from tokenizer_train.models.prior import Prior
from tokenizer_train.stored import Stored, describe
from tokenizer_train.training.finetune import read_networks, start_with_classes
from tokenizer_train.training.stage import Stage
from tokenizer_train.training.updater import Updater, modulation_parameters
from trainkeel.checkpoints import cached_rows
from trainkeel.errors import UserError
from trainkeel.seeding import seed_globals
from trainkeel.torch import Runtime, evaluating, fingerprint, load_whole, mean_of, shard, unsharded
from trainkeel.vision import ImageSet
from trainkeel.vision.data import data_identity, open_run_data, workers_for

log = logging.getLogger(__name__)


class PriorStage(Stage):
    """Trains a prior on token files, or on images that it tokenizes once and caches, or anew for each batch.

    Args:
        config: The config of `train-prior`.
        source: The run or export that holds the tokenizer.
        runtime: The device and the ranks.
        data: Images in memory, in place of `data.source`.
        preset: The preset's name, to store with the model.
        stored_identity: The fingerprints of the data that the source was trained on.
    """

    shardable = True

    def __init__(
        self,
        config: PriorTrainConfig,
        source: Stored,
        runtime: Runtime,
        data: object = None,
        preset: str | None = None,
        stored_identity: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(config, runtime)
        self.config = dataclasses.replace(config, run=runtime.config)
        self.tokenizer = tokenizer = source.tokenizer().requires_grad_(False).to(runtime.device)
        self._source_path = source.path
        self.identity = {"--from": fingerprint(tokenizer)}
        self._files = open_token_files(config.tokens, tokenizer)  # The training file, and then any held-out one.
        validation = None
        if self._files:
            self.classes = tuple(self._files[0].about.get("classes", source.classes("tokenizer")))
            held_out = self._files[1].fingerprint if self._files[1:] else str(config.data.eval_fraction)
            files_identity = {"tokens.source": self._files[0].fingerprint, "tokens.eval_source": held_out}
            self.identity = {**self.identity, **files_identity}
        else:
            validation = self._open_images(source, data, stored_identity or {})
        config = self.config

        seed_globals(config.run.seed, "init")
        self.prior = Prior(config.model, tokenizer.layout, len(self.classes)).to(runtime.device)
        self._nats = runtime.compiled(self.prior.nats)
        sublayers = [layer for block in self.prior.ar_model.blocks for layer in (block.attn1, block.ffn)]
        self.updater = Updater("prior", shard(self.prior, sublayers, runtime), config.optimizer, config.planned_steps)
        self.updater.overlap(config.accumulation, modulation_parameters(self.prior))
        self.check_sampling(tokenizer)
        self.monitor = Monitor(config, runtime, validation, tokenizer.shape, config.eval.sample_reference)
        self.state = {"tokenizer": tokenizer, **self.updater.state}
        self.info = describe(2, tokenizer, source.classes("tokenizer"), self.prior, self.classes, preset)
        self.metric_modes = self.monitor.modes(tokenizer=False, prior=True)

    def _open_images(self, source: Stored, data: object, stored_identity: Mapping[str, str]) -> ImageSet:
        """Open the images, resolve the config keys that depend on them, and return the held-out images."""
        self.data = opened = open_run_data(self.config.data, data, None, stored_identity)
        for images in (opened.train, opened.validation):
            fit_to_model(images, source, "tokenizer")
        tokens = self.config.tokens
        if tokens.crops == "auto" and opened.config.crop == "native":  # A few cached crops would miss most of a photo.
            tokens = dataclasses.replace(tokens, crops="fresh")
        elif tokens.crops == "auto":
            tokens = dataclasses.replace(tokens, crops="flip" if opened.config.flip else "center")
        if tokens.crops == "random" and not opened.config.has_random_crops:
            raise UserError(
                "tokens.crops=random is the training images' augmentation; it needs data.crop=random or native"
            )
        self.config = dataclasses.replace(self.config, data=opened.config, tokens=tokens)
        self.classes = opened.train.classes
        self.identity = {**self.identity, **data_identity(opened)}
        opened.validation.classes = self.classes  # Unlabelled held-out images then get the right null class.
        return opened.validation

    def initialise(self) -> None:
        for file in self._files:
            for _ in file.checked_chunks(self.tokenizer.layout, len(self.classes)):
                pass  # Reading the rows checks them, so that a bad one is named before the run folder is made.
        path = self._source_path if self.config.from_companion else self.config.run.init_from
        if path is None:
            return
        parts, classes = read_networks(path, ["prior", "tokenizer"])
        if "prior" not in parts:
            raise UserError(f"{path} holds no prior for run.init_from or from_companion to start from")
        if "tokenizer" in parts and fingerprint(parts["tokenizer"]) != fingerprint(self.tokenizer):
            log.warning("%s has another tokenizer than --from, so its ids may mean other things", path)
        prior = unsharded(self.updater.model)
        anew = start_with_classes(prior, self.classes, "prior", path, parts["prior"], classes["prior"])
        self.initialised_anew["prior"] = anew
        load_whole(self.updater.model, prior.state_dict())
        self.updater.restart_average()

    def prepare(self, folder: Path | None) -> None:
        config = self.config
        cache = folder and folder / "cache"
        train: TokenSet | ImageSet
        if self._files:
            train, self.held_out = file_tokens(self._files, config.data.eval_fraction, self.prior, cache, self.runtime)
        else:
            train = self.data.train
            if config.tokens.crops != "fresh":
                train = self._tokens(train, config.tokens.crops, cache and cache / "train")
            # The held-out tokens are not cached: they are few, and have no fingerprint of their own.
            self.held_out = self._tokens(self.data.validation, "center", None, config.eval.images)
        self.open_batches(train, workers_for(train, config.data.workers) if isinstance(train, ImageSet) else 0)

    def _tokens(self, images: ImageSet, crops: str, cache: Path | None, limit: int | None = None) -> TokenSet:
        """Tokenize the images, or read their tokens from `cache` if it holds them."""
        loader = Loader.of(self.config, self.runtime, images)
        key = [self.identity, crops, self.config.data.crop, self.config.data.flip]
        rows = cached_rows(
            cache, key, len(images), lambda: encode_rows(self.tokenizer, images, crops, loader, limit), self.runtime
        )
        return TokenSet(images.name, rows, self.tokenizer.layout.length)

    def step(self, step: int) -> Mapping[str, Any]:
        batch = self.batches.at(step)
        if "images" in batch:
            with self.runtime.autocast():
                batch["tokens"] = self.tokenizer.encode(batch["images"], batch["labels"])
        labels = self.drop_labels(batch["labels"], len(self.classes))
        chunks = []
        for tokens, classes in zip(
            batch["tokens"].split(self.micro_batch_size), labels.split(self.micro_batch_size), strict=True
        ):
            with self.runtime.autocast():
                loss = self._nats(tokens, classes, None, self.draw_visual_dropout(tokens)).mean()
            self.updater.backward(loss / self.config.accumulation)
            chunks.append({"loss/prior": loss})
        return mean_of(chunks) | self.update(self.updater, step, step)

    def evaluate(self, step: int) -> Mapping[str, Any]:
        # A prior that has never seen a label can only be asked for the null class.
        classes = self.classes if self.config.label_dropout < 1 else ()
        prior = self.updater.best
        with evaluating(prior):
            generator = ImageGenerator(self.tokenizer, prior, classes, self.config.sampling)
            return self.monitor.prior(generator, self.held_out)
