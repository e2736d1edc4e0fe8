"""Stage 2: a prior on the tokens of a frozen tokenizer."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizer_train.config import PriorTrainConfig
from tokenizer_train.datasets import fit_to_model, workers_for
from tokenizer_train.evaluation.monitor import Monitor
from tokenizer_train.models.generator import ImageGenerator
from tokenizer_train.models.prior import Prior
from tokenizer_train.stored import Stored, describe, fingerprint
from tokenizer_train.token_files import TokenFile, TokenSet
from tokenizer_train.tokenizing import encode_rows
from tokenizer_train.training.finetune import start_from
from tokenizer_train.training.stage import Stage, data_identity, evaluating, mean_of
from tokenizer_train.training.token_cache import cached_rows, file_tokens
from tokenizer_train.training.updater import Updater
from trainkeel.errors import UserError
from trainkeel.seeding import seed_globals
from trainkeel.torch import Batches, Runtime
from trainkeel.vision import ImageSet, open_data

log = logging.getLogger(__name__)


class PriorStage(Stage):
    def __init__(
        self, config: PriorTrainConfig, source: Stored, runtime: Runtime, data: object = None, preset: str | None = None
    ) -> None:
        super().__init__(config, runtime)
        self.config = dataclasses.replace(config, run=runtime.config)
        self.tokenizer = tokenizer = source.tokenizer().requires_grad_(False).to(runtime.device)
        self._source_path = source.path
        self.identity = {"the tokenizer of --from": fingerprint(tokenizer)}
        validation = None
        if config.tokens.file is None:
            validation = self._open_images(source, data)
        else:
            self._open_files(source)
        config = self.config

        seed_globals(config.run.seed, "init")
        self.prior = Prior(config.model, tokenizer.layout, len(self.classes)).to(runtime.device)
        self._nats = runtime.compiled(self.prior.nats)
        self.updater = Updater("prior", self.prior, config.optimizer, config.planned_steps)
        self.check_sampling(tokenizer)
        self.monitor = Monitor(config, runtime, validation)
        self.state = {"tokenizer": tokenizer, **self.updater.state}
        self.info = describe(2, tokenizer, source.classes("tokenizer"), self.prior, self.classes, preset)
        self.metric_modes = self.monitor.modes(tokenizer=False, prior=True)

    def _open_images(self, source: Stored, data: object) -> ImageSet:
        if self.config.tokens.eval_file is not None:
            raise UserError("tokens.eval_file is set without tokens.file")
        self.data = opened = open_data(self.config.data, data)
        for images in (opened.train, opened.validation):
            fit_to_model(images, source, "tokenizer")
        tokens = self.config.tokens
        if tokens.crops == "auto":
            tokens = dataclasses.replace(tokens, crops="flip" if opened.config.flip else "center")
        self.config = dataclasses.replace(self.config, data=opened.config, tokens=tokens)
        self.classes, self.identity = opened.train.classes, {**self.identity, **data_identity(opened)}
        return opened.validation

    def _open_files(self, source: Stored) -> None:
        layout, tokens = self.tokenizer.layout, self.config.tokens
        files = [TokenFile(path, layout.length) for path in (tokens.file, tokens.eval_file) if path is not None]
        self.classes = tuple(files[0].about.get("classes", source.classes("tokenizer")))
        for file in files:
            if file.about.get("tokenizer") not in (None, fingerprint(self.tokenizer)):
                raise UserError(f"{file.path} was made by other weights than the tokenizer of --from")
            if tuple(file.about.get("classes", self.classes)) != self.classes:
                raise UserError(f"{file.path} has other classes than {files[0].path}")
        held_out = files[1].fingerprint if tokens.eval_file else str(self.config.data.eval_fraction)
        self.identity = {**self.identity, "tokens.file": files[0].fingerprint, "the held-out tokens": held_out}
        self._files = files

    def initialise(self) -> None:
        for file in self._files if self.config.tokens.file else ():
            for _ in file.checked_chunks(self.tokenizer.layout, len(self.classes)):
                pass  # So that a bad row is named before the run folder is made.
        if self.config.run.init_from is not None or self.config.from_companion:
            stored = Stored(self.config.run.init_from or self._source_path)
            if not stored.has_prior:
                raise UserError(f"{stored.path} holds no prior for run.init_from or from_companion to start from")
            if fingerprint(stored.tokenizer()) != fingerprint(self.tokenizer):
                log.warning("%s has another tokenizer than --from, so its ids may mean other things", stored.path)
            self.initialised_anew["prior"] = start_from(
                self.prior, self.classes, "prior", stored.path, stored.read("prior"), stored.classes("prior")
            )
            self.updater.restart_average()

    def prepare(self, folder: Path | None) -> None:
        config, cache = self.config, folder and folder / "tokens"
        if config.tokens.file is not None:
            train, self.held_out = file_tokens(config, self.tokenizer.layout, len(self.classes), cache, self.runtime)
        else:
            train = self._tokens(self.data.train, config.tokens.crops, cache and cache / "train")
            # Few, and without a fingerprint of their own, so made afresh.
            self.held_out = self._tokens(self.data.validation, "center", None, config.eval.images)
        self.batches = Batches(
            train, config.batch_size, seed=config.run.seed, device=self.runtime.device, ranks=self.runtime
        )

    def _tokens(self, images: ImageSet, crops: str, cache: Path | None, limit: int | None = None) -> TokenSet:
        loading = self.runtime, self.config.eval.batch_size, workers_for(images, self.config.data.workers)
        key = [self.identity, crops, self.config.data.crop, self.config.data.flip]
        rows = cached_rows(
            cache, key, len(images), lambda: encode_rows(self.tokenizer, images, crops, *loading, limit), self.runtime
        )
        return TokenSet(images.name, rows, self.tokenizer.layout.length)

    def step(self, step: int) -> Mapping[str, Any]:
        assert self.batches is not None
        batch, chunks = self.batches.at(step), []
        labels = self.drop_labels(batch["labels"], len(self.classes))
        for tokens, classes in zip(batch["tokens"].split(self.chunk), labels.split(self.chunk), strict=True):
            with self.runtime.autocast():
                loss = self._nats(tokens, classes, None, self.hidden_rows(tokens)).mean()
            self.updater.backward(loss / self.config.accumulation)
            chunks.append({"loss/prior": loss})
        return mean_of(chunks) | self.update(self.updater, step, step)

    def evaluate(self, step: int) -> Mapping[str, Any]:
        classes = self.classes if self.config.label_dropout < 1 else ()
        with evaluating(self.updater.best):
            generator = ImageGenerator(self.tokenizer, self.updater.best, classes, self.config.sampling)
            return self.monitor.prior(generator, self.held_out)
