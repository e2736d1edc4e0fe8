"""Opens a trained model on disk for the commands that read one."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

from trainkeel.checkpoints.manager import run_checkpoints
from trainkeel.checkpoints.opening import open_checkpoint
from trainkeel.checkpoints.writing import write_export
from trainkeel.config.overrides import Overrides, absolute_paths, named_keys
from trainkeel.config.run_keys import HasRun
from trainkeel.config.schema import flatten, load_config, to_dict
from trainkeel.errors import UserError
from trainkeel.io.atomic import PathLike, check_output

Weights = Literal["auto", "ema", "raw"]
PRIVATE = {"init_from": None, "wandb": None}  # The `run.` keys that an export leaves out.
C = TypeVar("C", bound=HasRun)


def untrusted_code(path: object, name: str) -> UserError:
    """Return the error for a stored model that names code which the user has not allowed."""
    return UserError(f"{path} needs to import {name}; if you trust it, pass --allow-code (allow_code=True)")


def refuse_other_run(out: PathLike, package: str, stage: int = 1) -> None:
    """Refuse an output folder that holds a run of another package or another stage."""
    for checkpoint in run_checkpoints(Path(out)).all():
        info = checkpoint.about.get("info", {"package": package, "stage": stage})
        if (info.get("package"), info.get("stage", 1)) != (package, stage) and not checkpoint.damage():
            raise UserError(f"{out} holds another kind of run; each package and stage needs an --out of its own")


class StoredWeights:
    """A verified checkpoint or export that one package made. The package subclasses it.

    The checkpoint's `info` must hold `package` and `version`, and also `stage` (from 1) if the package has several.

    Args:
        path: A run folder, a checkpoint, an export, or an export's id on the Hub.
        checkpoint: Which checkpoint of a run to open: "best", "last" or a step.
        weights: "ema", "raw", or "auto" for the EMA weights where there are any.
        allow_code: Whether to import the user's code that the stored config names.

    Raises:
        UserError: If the folder is damaged, comes from another package or a newer version, or lacks those weights.
    """

    package: ClassVar[str]
    version: ClassVar[int] = 1  # The version of the `info` and of the weights' names.
    trained_parts: ClassVar[Sequence[str]]  # The network that each stage trains.
    unread: ClassVar[Sequence[str]] = ()  # The parts that need not verify; see `open_checkpoint`.

    def __init__(
        self, path: PathLike, checkpoint: str | int = "best", weights: Weights = "auto", allow_code: bool = False
    ) -> None:
        self.path, self.weights, self.allow_code = Path(path).expanduser(), weights, allow_code
        self.refuse_foreign()
        self.checkpoint = open_checkpoint(path, checkpoint, self.unread)
        self.info = self.checkpoint.about.get("info", {})
        self.stage: int = self.info.get("stage", 1)
        if self.info.get("package") != self.package:
            raise UserError(f"{path} was not made by {self.package}")
        if self.info.get("version", 1) > self.version:
            advice = f"this {self.package} reads up to {self.version}, so upgrade it"
            raise UserError(f"{path} has model version {self.info['version']}; {advice}")
        if weights not in ("auto", "ema", "raw"):
            raise UserError(f"weights: expected auto, ema or raw, got {weights!r}")
        if weights not in ("auto", self.weights_used):
            raise UserError(f"{path} holds only {self.weights_used} weights; leave out --weights")

    def refuse_foreign(self) -> None:
        """Raise a `UserError` that says how to convert `path`, if it has another project's format."""

    @property
    def inputs(self) -> list[object]:
        """The paths that no output may replace, for `check_output`."""
        return [self.path, self.checkpoint.path]

    @property
    def weights_used(self) -> str:
        """Which weights of this stage's network are read: "ema" or "raw"."""
        part = self.trained_parts[self.stage - 1]
        return "ema" if self.part_name(part) != part else str(self.info.get("weights", "raw"))

    def part_name(self, part: str) -> str:
        """Return the name under which the chosen weights of a network are stored."""
        return f"{part}_ema" if self.weights != "raw" and f"{part}_ema" in self.checkpoint else part

    def read(self, part: str) -> dict[str, Any]:
        """Return the chosen weights of a network."""
        return dict(self.checkpoint.read(self.part_name(part)))

    def config_values(self) -> dict[str, Any]:
        """Return the config as plain values. It is empty for a model that was saved without a run."""
        return dict(self.checkpoint.about.get("config", {}))

    def export(
        self, out: PathLike, parts: Iterable[str], files: Mapping[str, bytes] | None = None, **info: Any
    ) -> Path:
        """Write these networks, the config and any `files` to the folder `out`, without optimizers or history."""
        check_output(out, folder=True, inputs=self.inputs)
        metadata = {key: self.checkpoint.about.get(key, {}) for key in ("step", "metrics", "identity")}
        if config := self.config_values():
            metadata["config"] = config | {"run": config["run"] | PRIVATE}
        metadata["info"] = self.info | {"weights": self.weights_used} | info
        return write_export(out, {**{part: self.read(part) for part in parts}, **(files or {})}, **metadata)


class StoredModel(StoredWeights, Generic[C]):
    """Stored weights together with their typed config, which `overrides` may change.

    Args:
        overrides: Changes to the stored config.
        allowed: The prefixes of the keys that may change. Changing another key would do nothing, so it is refused.

    Attributes:
        config: The config with the overrides.
        trained: The config without the overrides.
        named: The keys that the overrides name.
        changed: The keys whose values the overrides changed.
    """

    schemas: ClassVar[Sequence[type[Any]]]  # The config class of each stage.
    path_keys: ClassVar[Mapping[str, Sequence[str]]] = {}  # The keys that hold paths; see `absolute_paths`.
    # The device and the precision of the training machine need not suit this one.
    machine: ClassVar[Mapping[str, Any]] = {"run.device": "auto", "run.precision": "auto"}
    always_allowed: ClassVar[Sequence[str]] = ()  # The keys that every command may override.

    def __init__(
        self,
        path: PathLike,
        checkpoint: str | int = "best",
        weights: Weights = "auto",
        overrides: Overrides = (),
        allowed: Sequence[str] = (),
        allow_code: bool = False,
    ) -> None:
        super().__init__(path, checkpoint, weights, allow_code)
        self.named = named_keys(overrides)
        self.trained = self._load(())
        self.config = self._load(overrides)
        old, new = flatten(to_dict(self.trained)), flatten(to_dict(self.config))
        self.changed = {key for key in new if old.get(key) != new[key]}
        allowed = (*allowed, *self.always_allowed)
        if idle := sorted(key for key in self.changed if not key.startswith(allowed)):
            raise UserError(f"{idle[0]} cannot change in this command; only {', '.join(allowed)} can")
        self._follow_changes(overrides)

    def _follow_changes(self, overrides: Overrides) -> None:
        """Let a subclass refuse the changed keys, or adjust the keys that depend on them."""

    def _load(self, overrides: Overrides, **sections: Any) -> C:
        saved = self.checkpoint.about["config"] | sections
        config: C = load_config(self.schemas[self.stage - 1], saved, self.machine, overrides=overrides)
        return absolute_paths(config, self.path_keys)  # Another spelling of a path is no change.

    @property
    def inputs(self) -> list[object]:
        """The model's folder and every path that its config names, as trained and as changed, for `check_output`."""
        found = super().inputs
        for config in (self.trained, self.config):
            for name, keys in self.path_keys.items():
                found += [getattr(getattr(config, name, None), key, None) for key in keys]
        return found

    def config_values(self) -> dict[str, Any]:
        return to_dict(self.config)

    def code_at(self, key: str) -> str | None:
        """Return the name of the user's code to import for this config key, such as module:factory, or None."""
        return None

    def refuse_unnamed_code(self, keys: Iterable[str]) -> None:
        """Refuse code that only the stored config names, unless `allow_code` is set. That config may be anyone's."""
        for key in keys:
            if not self.allow_code and key not in self.named and (name := self.code_at(key)):
                raise untrusted_code(self.path, f"{key}={name}")
