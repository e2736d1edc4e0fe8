"""A trained image model on disk, as the commands that read it need it. This imports torch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar

from torch import Tensor

from trainkeel.checkpoints import open_checkpoint, run_checkpoints, write_export
from trainkeel.config import flatten, load_config, to_dict
from trainkeel.errors import UserError
from trainkeel.factories import is_factory
from trainkeel.files import PathLike
from trainkeel.run_config import HasRun
from trainkeel.torch import Runtime
from trainkeel.vision.config import EIGHT_BIT, DataConfig
from trainkeel.vision.data import ImageData, open_data, open_images
from trainkeel.vision.image_set import ImageSet
from trainkeel.vision.keys import Overrides, absolute_paths, inherited_data, named_keys
from trainkeel.vision.sources import PYTHON_OBJECT
from trainkeel.vision.store import Store

Weights = Literal["auto", "ema", "raw"]
MACHINE_KEYS = ("eval.batch_size", "run.device", "run.precision")  # Every command may override these.
SPLITS = ("train", "validation", "test")


class HasData(HasRun, Protocol):
    @property
    def data(self) -> DataConfig: ...


C = TypeVar("C", bound=HasData)


def refuse_seen_examples(trained: DataConfig, asked: DataConfig) -> None:
    """A larger fraction of the same data would pass training examples off as held out."""
    if asked.source == trained.source and asked.eval_source is None and asked.eval_fraction > trained.eval_fraction:
        held = f"only {trained.eval_fraction:g} of the data was held out of training"
        raise UserError(f"data.eval_fraction cannot rise to {asked.eval_fraction:g}: {held}")


class TrainedModel(Generic[C]):
    """A verified checkpoint or export, with its config as changed by `overrides`. A package subclasses it.

    Its `info` must hold `package` and `stage`, from 1.

    Args:
        allowed: The starts of the keys that may change; any other would do nothing, and is refused.

    Attributes:
        named, changed: The keys that the overrides name, and those whose values they changed.
    """

    package: ClassVar[str]
    schemas: ClassVar[Sequence[type[Any]]]  # The config of each stage,
    trained_parts: ClassVar[Sequence[str]]  # and the network that it trains.
    path_keys: ClassVar[Mapping[str, Sequence[str]]]  # As for `absolute_paths`.

    def __init__(
        self,
        path: PathLike,
        checkpoint: str | int = "best",
        weights: Weights = "auto",
        overrides: Overrides = (),
        allowed: Sequence[str] = (),
    ) -> None:
        self.path, self.weights = Path(path).expanduser(), weights
        self.refuse_foreign()
        self.checkpoint = open_checkpoint(self.path, checkpoint)
        self.info = self.checkpoint.about.get("info", {})
        if self.info.get("package") != self.package:
            raise UserError(f"{path} was not made by {self.package}")
        if weights not in ("auto", "ema", "raw"):
            raise UserError(f"weights: expected auto, ema or raw, got {weights!r}")
        if weights not in ("auto", self.weights_used):
            raise UserError(f"{path} holds only {self.weights_used} weights; leave out --weights")
        schema = self.schemas[self.info["stage"] - 1]
        # What the training machine resolved does not bind this one.
        machine = {"run.device": "auto", "run.precision": "auto", "data.workers": "auto"}
        saved, self.named = self.checkpoint.about["config"], named_keys(overrides)
        before, config = (load_config(schema, saved, machine, overrides=given) for given in ((), overrides))
        old, new = flatten(to_dict(before)), flatten(to_dict(config))
        self.changed, allowed = {key for key in new if old.get(key) != new[key]}, (*allowed, *MACHINE_KEYS)
        if idle := sorted(key for key in self.changed if not key.startswith(allowed)):
            raise UserError(f"{idle[0]} cannot change in this command; only {', '.join(allowed)} can")
        if not self.changed & {"data.source", "latents.source"}:
            refuse_seen_examples(before.data, config.data)
        saved = saved | {"data": inherited_data(saved["data"], "data.source" in self.changed)}
        self.config: C = absolute_paths(load_config(schema, saved, machine, overrides=overrides), self.path_keys)

    def refuse_foreign(self) -> None:
        """The place to say that `path` is in another project's format, and how to convert it."""

    def read_source(self, path: Path) -> Store | None:
        """The package's own kinds of data file, if it has any."""
        return None

    @classmethod
    def refuse_other_stage(cls, out: PathLike, stage: int) -> None:
        ours = {"package": cls.package, "stage": stage}
        for checkpoint in run_checkpoints(Path(out)).all():
            info = checkpoint.about.get("info", ours)
            if any(info.get(key) != ours[key] for key in ours) and not checkpoint.damage():
                raise UserError(f"{out} holds another kind of run; each stage needs an --out of its own")

    @property
    def weights_used(self) -> str:
        """ema or raw, for the network that its stage trained."""
        part = self.trained_parts[self.info["stage"] - 1]
        return "ema" if self.part_name(part) != part else str(self.info.get("weights", "raw"))

    @property
    def intensity_range(self) -> tuple[float, float]:
        limits = self.config.data.intensity_range
        return EIGHT_BIT if limits == "auto" else limits

    def refuse_unnamed_code(self, keys: Sequence[str]) -> None:
        """A stored config may come from anyone: code named at these keys runs only if the caller names it too."""
        values = flatten(to_dict(self.config))
        for key in keys:
            name = values[key]
            if name and is_factory(name) and name.partition(":")[0] != "sample" and key not in self.named:
                raise UserError(f"{self.path} names the code {name}; to let it run, add {key}={name}")

    def part_name(self, part: str) -> str:
        return f"{part}_ema" if self.weights != "raw" and f"{part}_ema" in self.checkpoint else part

    def read(self, part: str) -> dict[str, Tensor]:
        return dict(self.checkpoint.read(self.part_name(part)))

    def runtime(self) -> Runtime:
        return Runtime(self.config.run)

    def open_splits(self, data: object | None = None) -> ImageData:
        """The splits of the model's data, or of other `data`."""
        config = self.config.data
        if data is not None and config.source != PYTHON_OBJECT and "data.eval_source" not in self.named:
            config = replace(config, eval_source=None)
        self.refuse_unnamed_code(["data.eval_source"] * bool(config.eval_source) + ["data.source"] * (data is None))
        opened = open_data(config, data, self.read_source)
        trained_on = opened.fingerprint == self.checkpoint.about.get("identity", {}).get("data.source")
        other = data is not None or "data.source" in self.changed
        if other and not trained_on and config.eval_source is None and opened.test is opened.validation:
            # The model has seen none of it, so all of it is for testing.
            whole = open_images(config.source if data is None else data, config, reader=self.read_source)
            opened = replace(opened, test=whole)
        return opened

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

    def export(self, out: PathLike, parts: Iterable[str]) -> Path:
        """Write these networks and the config, without optimizers or history."""
        config = to_dict(self.config)
        config["run"]["init_from"] = None
        about = {key: self.checkpoint.about.get(key, {}) for key in ("step", "metrics", "identity")}
        info = self.info | {"weights": self.weights_used}
        return write_export(out, {part: self.read(part) for part in parts}, config=config, info=info, **about)
