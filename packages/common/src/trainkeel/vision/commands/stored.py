"""Open a trained image model and its data, for the commands that read one. This module needs torch."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from trainkeel.commands.stored import StoredModel
from trainkeel.commands.user_code import PYTHON_OBJECT, is_factory
from trainkeel.config.overrides import Overrides, refuse_idle
from trainkeel.config.schema import flatten, to_dict
from trainkeel.errors import UserError
from trainkeel.torch import Runtime, command_runtime
from trainkeel.vision.commands.inheritance import C, inherited_data, refuse_seen_examples
from trainkeel.vision.data.config import EIGHT_BIT
from trainkeel.vision.data.image_set import ImageSet
from trainkeel.vision.data.splits import ImageData, open_images, open_run_data, repeats_training_images
from trainkeel.vision.sources.dispatch import without_built_in
from trainkeel.vision.sources.store import Store

log = logging.getLogger(__name__)
FID_KEYS = ("eval.feature_weights", "eval.reconstruction_reference", "eval.sample_reference")
SPLITS = ("train", "validation", "test")


class ImageModel(StoredModel[C]):
    """A `StoredModel` that was trained on images, and can open them again."""

    machine: ClassVar[Mapping[str, Any]] = {**StoredModel.machine, "data.workers": "auto"}
    always_allowed = ("eval.batch_size", "run.device", "run.precision", "run.deterministic")

    def _follow_changes(self, overrides: Overrides) -> None:
        """Refuse a split that would score trained images, and drop the data keys that belong to a replaced source."""
        if not (self.changed & {"data.source", "latents.source"} or self.trained.data.eval_source):
            refuse_seen_examples(self.trained.data, self.config.data)
        data = inherited_data(self.checkpoint.about["config"]["data"], "data.source" in self.changed)
        self.config = self._load(overrides, data=data)

    @property
    def inputs(self) -> list[object]:
        return without_built_in(super().inputs)

    def read_source(self, path: Path) -> Store | None:
        """Open a path in one of the package's own kinds of data file, or return None. Subclasses override this."""
        return None

    @property
    def intensity_range(self) -> tuple[float, float]:
        """The stored values that the model's -1 and 1 stand for."""
        limits = self.config.data.intensity_range
        return EIGHT_BIT if limits == "auto" else limits

    def code_at(self, key: str) -> str | None:
        name = flatten(to_dict(self.config))[key]
        return name if name and _is_user_code(name) else None

    def refuse_fid_keys_without(self, features: str | None) -> None:
        """Refuse overrides of the FID's keys if no feature network is named, since they would do nothing."""
        if not features:
            refuse_idle(self.changed, FID_KEYS, "without eval.features, the network of the FID, such as inception")

    def require_null_class(self, is_conditional: bool) -> None:
        """Refuse a prior that has never seen an image without its condition, for a command that gives it none."""
        if is_conditional and flatten(to_dict(self.config))["label_dropout"] == 0:
            raise UserError(f"this command reads no labels, but {self.path} was trained with label_dropout=0")

    def runtime(self) -> Runtime:
        return command_runtime(self.config.run)

    def open_splits(self, data: object | None = None) -> ImageData:
        """Open the splits of the model's own data, or of `data` in its place."""
        config = self.config.data
        if data is not None and config.source != PYTHON_OBJECT and "data.eval_source" not in self.named:
            config = replace(config, eval_source=None)
        if config.eval_source:
            self.refuse_unnamed_code(["data.eval_source"])
        if data is None:
            self.refuse_unnamed_code(["data.source"])
        identity = self.checkpoint.about.get("identity", {})
        trained_on = identity.get("data.source")
        if self.trained.data.eval_source and config.eval_source is None:  # Then training held none of its source out.
            opened = open_run_data(replace(config, eval_fraction=0), data, self.read_source, identity)
            if opened.fingerprint == trained_on:
                log.warning("all of %s was trained on, so none of it is held out", opened.train.name)
                return opened
        opened = open_run_data(config, data, self.read_source, identity)
        replaced = data is not None or "data.source" in self.changed
        if (
            replaced
            and opened.fingerprint != trained_on
            and config.eval_source is None
            and opened.test is opened.validation
        ):
            # The model has seen none of it, so all of it is for testing.
            whole = open_images(config.source if data is None else data, config, reader=self.read_source)
            opened = replace(opened, test=whole)
        return opened

    def images_to_fit(self, opened: ImageData, scored: ImageSet) -> ImageSet | None:
        """Return the images on which to fit a baseline for `scored`, one of the `opened` splits.

        These are the opened training images, unless they are scored themselves. Then they are the images that the
        model was trained on, or None if those are the same, have changed or cannot be opened.
        """
        if scored.name not in ("train", opened.train.name) and not repeats_training_images(opened):
            return opened.train
        config = self.trained.data
        identity = self.checkpoint.about.get("identity", {})
        trained_on = identity.get("data.source")
        if trained_on in (None, opened.fingerprint) or (_is_user_code(config.source) and not self.allow_code):
            return None
        if config.eval_source is not None:
            config = replace(config, eval_source=None, eval_fraction=0)
        try:
            own = open_run_data(config, None, self.read_source, identity)
        except UserError as error:
            log.info("the model's own training images cannot be opened: %s", error)
            return None
        return own.train if own.fingerprint == trained_on and own.train.name != scored.name else None

    def open_split(self, source: object | None, split: str | None, default: str = "test") -> ImageSet:
        """Open one split of `source` or of the model's data.

        Without `split`, this opens all of a source that the caller has named, and else the `default` split. A warning
        says if pictures are brought to the model's size.
        """
        images = self._open_split(source, split, default)
        if change := images.change_of_size():
            log.warning("%s", change)
        return images

    def open_whole(self, source: object | None, split: str | None) -> ImageSet:
        """Open pictures as `open_split` does, for a command that reads them at their own size."""
        refuse_idle(self.changed, ["data.crop", "data.flip", "eval.batch_size"], "on pictures at their own size")
        return self._open_split(source, split, "test")

    def _open_split(self, source: object | None, split: str | None, default: str) -> ImageSet:
        if split is not None and split not in (*SPLITS, "all"):
            raise UserError(f"split: expected {', '.join(SPLITS)} or all, got {split!r}")
        split = split or ("all" if source is not None or "data.source" in self.changed else default)
        if split != "all":
            images: ImageSet = getattr(self.open_splits(source), split)
            return images
        if source is None:
            self.refuse_unnamed_code(["data.source"])
            source = self.config.data.source
        return open_images(source, self.config.data, reader=self.read_source)


def _is_user_code(source: str) -> bool:
    """Return whether a source is a `module:factory`. The built-in `sample:test` only looks like one."""
    return is_factory(source) and source.partition(":")[0] != "sample"
