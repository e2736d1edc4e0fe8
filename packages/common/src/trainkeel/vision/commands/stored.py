"""A trained image model on disk, as the commands that read it need it. This imports torch."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from trainkeel.commands.stored import StoredModel, Weights
from trainkeel.commands.user_code import PYTHON_OBJECT, is_factory
from trainkeel.config.overrides import Overrides, refuse_idle
from trainkeel.config.schema import flatten, to_dict
from trainkeel.errors import UserError
from trainkeel.io.atomic import PathLike
from trainkeel.torch import Runtime
from trainkeel.vision.commands.inheritance import C, inherited_data, refuse_seen_examples
from trainkeel.vision.data.config import EIGHT_BIT
from trainkeel.vision.data.image_set import ImageSet
from trainkeel.vision.data.splits import ImageData, open_images, open_run_data, repeats_training_images
from trainkeel.vision.sources.selection import without_built_in
from trainkeel.vision.sources.store import Store

log = logging.getLogger(__name__)
MACHINE_KEYS = ("eval.batch_size", "run.device", "run.precision")  # Every command may override these.
FID_KEYS = ("eval.feature_weights", "eval.reconstruction_reference", "eval.sample_reference")
SPLITS = ("train", "validation", "test")


class ImageModel(StoredModel[C]):
    """A `StoredModel` that was trained on images, and can open them again."""

    machine: ClassVar[Mapping[str, Any]] = {**StoredModel.machine, "data.workers": "auto"}

    def __init__(
        self,
        path: PathLike,
        checkpoint: str | int = "best",
        weights: Weights = "auto",
        overrides: Overrides = (),
        allowed: Sequence[str] = (),
        allow_code: bool = False,
    ) -> None:
        super().__init__(path, checkpoint, weights, overrides, (*allowed, *MACHINE_KEYS), allow_code)
        if not (self.changed & {"data.source", "latents.source"} or self.trained.data.eval_source):
            refuse_seen_examples(self.trained.data, self.config.data)
        data = inherited_data(self.checkpoint.about["config"]["data"], "data.source" in self.changed)
        self.config = self._load(overrides, data=data)

    @property
    def inputs(self) -> list[object]:
        return without_built_in(super().inputs)

    def read_source(self, path: Path) -> Store | None:
        """The package's own kinds of data file, if it has any."""
        return None

    @property
    def intensity_range(self) -> tuple[float, float]:
        limits = self.config.data.intensity_range
        return EIGHT_BIT if limits == "auto" else limits

    def code_at(self, key: str) -> str | None:
        name = flatten(to_dict(self.config))[key]
        return name if name and is_factory(name) and name.partition(":")[0] != "sample" else None

    def refuse_fid_keys_without(self, features: str | None) -> None:
        if not features:
            refuse_idle(self.changed, FID_KEYS, "without eval.features, the network of the FID, such as inception")

    def runtime(self) -> Runtime:
        return Runtime(self.config.run)

    def open_splits(self, data: object | None = None) -> ImageData:
        """The splits of the model's data, or of other `data`."""
        config = self.config.data
        if data is not None and config.source != PYTHON_OBJECT and "data.eval_source" not in self.named:
            config = replace(config, eval_source=None)
        self.refuse_unnamed_code(["data.eval_source"] * bool(config.eval_source) + ["data.source"] * (data is None))
        identity = self.checkpoint.about.get("identity", {})
        seen = identity.get("data.source")
        if self.trained.data.eval_source and config.eval_source is None:  # Then training held none of its source out.
            opened = open_run_data(replace(config, eval_fraction=0), data, self.read_source, identity)
            if opened.fingerprint == seen:
                log.warning("all of %s was trained on, so none of it is held out", opened.train.name)
                return opened
        opened = open_run_data(config, data, self.read_source, identity)
        other = data is not None or "data.source" in self.changed
        if other and opened.fingerprint != seen and config.eval_source is None and opened.test is opened.validation:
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
        identity, config = self.checkpoint.about.get("identity", {}), self.trained.data
        seen = identity.get("data.source")
        is_code = is_factory(config.source) and config.source.partition(":")[0] != "sample"
        if seen in (None, opened.fingerprint) or (is_code and not self.allow_code):
            return None
        if config.eval_source is not None:
            config = replace(config, eval_source=None, eval_fraction=0)
        try:
            own = open_run_data(config, None, self.read_source, identity)
        except UserError as error:
            log.info("the model's own training images cannot be opened: %s", error)
            return None
        return own.train if own.fingerprint == seen and own.train.name != scored.name else None

    def open_split(self, source: object | None, split: str | None, default: str) -> ImageSet:
        """All of a source that the caller names, else one split of the model's data."""
        if split is not None and split not in (*SPLITS, "all"):
            raise UserError(f"split: expected {', '.join(SPLITS)} or all, got {split!r}")
        split = split or ("all" if source is not None or "data.source" in self.changed else default)
        if split != "all":
            images: ImageSet = getattr(self.open_splits(source), split)
            return images
        self.refuse_unnamed_code(["data.source"] * (source is None))
        config = self.config.data
        return open_images(config.source if source is None else source, config, reader=self.read_source)
