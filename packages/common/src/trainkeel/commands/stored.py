"""A trained model on disk, as the commands that read it need it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

from trainkeel.checkpoints.manager import open_checkpoint, run_checkpoints, write_export
from trainkeel.config.overrides import Overrides, absolute_paths, named_keys
from trainkeel.config.run_keys import HasRun
from trainkeel.config.schema import flatten, load_config, to_dict
from trainkeel.errors import UserError
from trainkeel.io.atomic import PathLike, check_output

Weights = Literal["auto", "ema", "raw"]
PRIVATE = {"init_from": None, "wandb": None}  # The `run.` keys that an export leaves out.
C = TypeVar("C", bound=HasRun)


def untrusted_code(path: object, name: str) -> UserError:
    return UserError(f"{path} needs to import {name}; if you trust it, pass --allow-code (allow_code=True)")


def check_origin(info: Mapping[str, Any], package: str, version: int, path: object) -> None:
    if info.get("package") != package:
        raise UserError(f"{path} was not made by {package}")
    if info.get("version", 1) > version:
        raise UserError(
            f"{path} has model version {info['version']}; this {package} reads up to {version}, so upgrade it"
        )


def check_weights(asked: str, found: str, path: object) -> None:
    if asked not in ("auto", "ema", "raw"):
        raise UserError(f"weights: expected auto, ema or raw, got {asked!r}")
    if asked not in ("auto", found):
        raise UserError(f"{path} holds only {found} weights; leave out --weights")


def refuse_other_run(out: PathLike, package: str, stage: int = 1) -> None:
    for checkpoint in run_checkpoints(Path(out)).all():
        info = checkpoint.about.get("info", {"package": package, "stage": stage})
        if (info.get("package"), info.get("stage", 1)) != (package, stage) and not checkpoint.damage():
            raise UserError(f"{out} holds another kind of run; each package and stage needs an --out of its own")


class StoredModel(Generic[C]):
    """A verified checkpoint or export, with its config as changed by `overrides`. A package subclasses it.

    Its `info` must hold `package`, `version` and, if there are several, the `stage`, from 1.

    Args:
        allowed: The starts of the keys that may change; any other would do nothing, and is refused.
        allow_code: Whether the user's code that it names may be imported.

    Attributes:
        named, changed: The keys that the overrides name, and those whose values they changed.
        trained: The config without the overrides.
    """

    package: ClassVar[str]
    version: ClassVar[int] = 1  # Of its `info` and of the names of its weights.
    schemas: ClassVar[Sequence[type[Any]]]  # The config of each stage,
    trained_parts: ClassVar[Sequence[str]]  # and the network that it trains.
    path_keys: ClassVar[Mapping[str, Sequence[str]]] = {}  # As for `absolute_paths`.
    unread: ClassVar[Sequence[str]] = ()  # As for `open_checkpoint`.
    # What the training machine resolved does not bind this one.
    machine: ClassVar[Mapping[str, Any]] = {"run.device": "auto", "run.precision": "auto"}

    def __init__(
        self,
        path: PathLike,
        checkpoint: str | int = "best",
        weights: Weights = "auto",
        overrides: Overrides = (),
        allowed: Sequence[str] = (),
        allow_code: bool = False,
    ) -> None:
        self.path, self.weights, self.allow_code = Path(path).expanduser(), weights, allow_code
        self.refuse_foreign()
        self.checkpoint = open_checkpoint(path, checkpoint, self.unread)
        self.info = self.checkpoint.about.get("info", {})
        check_origin(self.info, self.package, self.version, path)
        self.stage: int = self.info.get("stage", 1)
        check_weights(weights, self.weights_used, path)
        self.named, self.trained, self.config = named_keys(overrides), self._load(()), self._load(overrides)
        old, new = flatten(to_dict(self.trained)), flatten(to_dict(self.config))
        self.changed = {key for key in new if old.get(key) != new[key]}
        if idle := sorted(key for key in self.changed if not key.startswith(tuple(allowed))):
            raise UserError(f"{idle[0]} cannot change in this command; only {', '.join(allowed)} can")

    def _load(self, overrides: Overrides, **sections: Any) -> C:
        saved = self.checkpoint.about["config"] | sections
        config: C = load_config(self.schemas[self.stage - 1], saved, self.machine, overrides=overrides)
        return absolute_paths(config, self.path_keys)  # Another spelling of a path is no change.

    @property
    def inputs(self) -> list[object]:
        """The model's folder and every path that its config names, as trained and as changed, for `check_output`."""
        found: list[object] = [self.path, self.checkpoint.path]
        for config in (self.trained, self.config):
            for name, keys in self.path_keys.items():
                found += [getattr(getattr(config, name, None), key, None) for key in keys]
        return found

    def refuse_foreign(self) -> None:
        """The place to say that `path` is in another project's format, and how to convert it."""

    def code_at(self, key: str) -> str | None:
        """The user's code that the config names at this key, if any."""
        return None

    def refuse_unnamed_code(self, keys: Iterable[str]) -> None:
        """A stored config may come from anyone: its code runs only if the caller allows that, or names it too."""
        for key in keys:
            if not self.allow_code and key not in self.named and (name := self.code_at(key)):
                raise untrusted_code(self.path, f"{key}={name}")

    @property
    def weights_used(self) -> str:
        """ema or raw, for the network that its stage trained."""
        part = self.trained_parts[self.stage - 1]
        return "ema" if self.part_name(part) != part else str(self.info.get("weights", "raw"))

    def part_name(self, part: str) -> str:
        return f"{part}_ema" if self.weights != "raw" and f"{part}_ema" in self.checkpoint else part

    def read(self, part: str) -> dict[str, Any]:
        return dict(self.checkpoint.read(self.part_name(part)))

    def export(self, out: PathLike, parts: Iterable[str], **info: Any) -> Path:
        """Write these networks and the config, without optimizers or history."""
        check_output(out, folder=True, inputs=self.inputs)
        config = to_dict(self.config)
        config["run"] |= PRIVATE
        about = {key: self.checkpoint.about.get(key, {}) for key in ("step", "metrics", "identity")}
        info = self.info | {"weights": self.weights_used} | info
        return write_export(out, {part: self.read(part) for part in parts}, config=config, info=info, **about)
