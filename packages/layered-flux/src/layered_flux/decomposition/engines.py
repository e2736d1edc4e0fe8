"""The two kinds of model behind `decompose`: poster splitters and diffusion models. Each loads on first use."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch

from layered_flux.decomposition.input_image import InputImage, with_transparency
from layered_flux.decomposition.proposer import propose_boxes
from layered_flux.decomposition.requests import NamedBox, named_boxes, with_default_names
from layered_flux.designs.boxes import FIRST_LAYER
from layered_flux.designs.design import Design
from layered_flux.posters.filling.complete import Inpainter
from layered_flux.posters.splitter import load_splitter
from layered_flux.stored import SAMPLING_KEYS, Stored, dtype_of
from trainkeel.commands import Weights, call_factory, find_factory, is_factory
from trainkeel.config import Overrides, RunConfig, load_config, named_keys
from trainkeel.errors import UserError
from trainkeel.io import PathLike, sha256
from trainkeel.torch import Runtime, command_runtime

log = logging.getLogger(__name__)
FINDER = "splitter "  # A splitter's name as a box finder is this prefix and its fingerprint.
SPLITTER_KEYS = {"run.device", "run.deterministic"}  # The only keys that may be overridden for a splitter.


class ModelError(UserError):
    """A model cannot be loaded. No single picture is at fault, so this error ends a batch."""


class Engine(Protocol):
    """What a `Job` needs from a model.

    Attributes:
        inputs: The paths that the model is read from.
        seed: The seed to use if the command gives none.
    """

    runtime: Runtime
    inputs: Sequence[object]
    seed: int
    reads_prompts: bool

    @property
    def settings(self) -> list[Any]:
        """Everything about the model that affects a result."""

    @property
    def finder(self) -> str:
        """The name of the method that `find` uses, which is stored with the boxes that it found."""

    def find(self, picture: InputImage, name: str) -> list[NamedBox]:
        """Find boxes in the picture `name`, which came without any."""

    def completed(self, boxes: Sequence[NamedBox]) -> list[NamedBox]:
        """Return the boxes as they are to be stored, with any default names added."""

    def split(self, picture: InputImage, boxes: Sequence[NamedBox], prompt: str, seed: int) -> Design:
        """Return the background and one layer for each box."""


def is_default_finder(name: str | None) -> bool:
    """Return whether `name` is a model's own box finder, as opposed to a user's proposer or given boxes."""
    return name is not None and (name.startswith(FINDER) or name == code_name(propose_boxes))


def code_name(code: object) -> str:
    """Return `module:name` of a function, or of an object's class."""
    return f"{code.__module__}:{getattr(code, '__qualname__', type(code).__name__)}"


def inpainter_identity(given: str | Inpainter) -> list[str]:
    """Return the inpainter's name and a digest of the file that defines it, so that an edit renews the results."""
    if isinstance(given, str) and not is_factory(given):
        raise UserError(f"--inpainter {given}: expected module:factory")
    code = find_factory(given, "--inpainter") if isinstance(given, str) else given
    if not callable(code):
        raise UserError(f"inpainter: expected module:factory or a function of an image and a mask, got {given!r:.40}")
    file = Path(getattr(inspect.getmodule(code), "__file__", None) or "")  # Code in a notebook has no file.
    return [given if isinstance(given, str) else code_name(code), sha256(file) if file.is_file() else ""]


def make_inpainter(given: str | Inpainter) -> Inpainter:
    """Call the factory, if one is named, and return the inpainter."""
    inpainter: Inpainter = call_factory(given, {}, "--inpainter") if isinstance(given, str) else given
    if not callable(inpainter):
        raise UserError(f"--inpainter {given} must return a function of an image and a mask, not {inpainter!r:.40}")
    return inpainter


class SplitterEngine:
    """The built-in poster splitter, or one that was fine-tuned."""

    reads_prompts = False

    def __init__(self, stored: Stored | None, runtime: Runtime, inpainter: str | Inpainter | None) -> None:
        self.runtime, self._stored, self._inpainter = runtime, stored, inpainter
        self.inputs: Sequence[object] = stored.inputs if stored else ()
        self.seed = stored.config.run.seed if stored else 0
        self._inpainter_identity = None if inpainter is None else inpainter_identity(inpainter)

    @cached_property
    def _splitter(self) -> Any:
        with _loading_model():
            if self._stored is None:
                return load_splitter(device=self.runtime.device)
            return self._stored.model(self.runtime.device, torch.float32)

    @property
    def settings(self) -> list[Any]:
        return [self._splitter.fingerprint, self._inpainter_identity]

    @property
    def finder(self) -> str:
        return f"{FINDER}{self._splitter.fingerprint}"

    def find(self, picture: InputImage, name: str) -> list[NamedBox]:
        found = [{"box": box, "kind": kind} for box, kind in self._splitter.find_boxes(picture.contrasted)]
        return named_boxes(found, "the boxes that were found")

    def completed(self, boxes: Sequence[NamedBox]) -> list[NamedBox]:
        return list(boxes)

    def split(self, picture: InputImage, boxes: Sequence[NamedBox], prompt: str, seed: int) -> Design:
        if self._inpainter is not None and self._splitter.inpainter is None:
            with _loading_model():
                self._splitter.inpainter = make_inpainter(self._inpainter)
        places = [entry.box for entry in boxes]
        names, kinds = [entry.name for entry in boxes], [entry.kind for entry in boxes]
        design = self._splitter.decompose(picture.contrasted, places, prompt, names=names, kinds=kinds, seed=seed)
        return with_transparency(design, picture)


class DiffusionEngine:
    """A pixel model or a FLUX model."""

    finder = code_name(propose_boxes)

    def __init__(self, stored: Stored, offload: bool) -> None:
        self._stored, self._offload = stored, offload
        self.runtime, self.seed = stored.runtime(), stored.config.run.seed
        self.inputs: Sequence[object] = stored.inputs
        self.reads_prompts = stored.config.model.codec == "vae"
        self.settings = [stored.fingerprint, self.runtime.config.precision]

    @cached_property
    def _model(self) -> Any:
        with _loading_model():
            model: Any = self._stored.model(self.runtime.device, dtype_of(self.runtime), self._offload)
            if model.prompts is not None:  # Load the text encoders now, so that no picture is blamed if that fails.
                model.prompts("", model.config.text_length)
        return model

    def find(self, picture: InputImage, name: str) -> list[NamedBox]:
        found, limit = propose_boxes(picture.flat), self._stored.config.model.slots - FIRST_LAYER
        if len(found) > limit:
            log.warning("%s: only the largest %d of %d boxes fit the model", name, limit, len(found))
        return named_boxes(found[:limit], "the boxes that were found")

    def completed(self, boxes: Sequence[NamedBox]) -> list[NamedBox]:
        return with_default_names(boxes)

    def split(self, picture: InputImage, boxes: Sequence[NamedBox], prompt: str, seed: int) -> Design:
        design: Design = self._model.decompose(picture.flat, [entry.box for entry in boxes], prompt, seed=seed)
        pairs = zip(design.layers, boxes, strict=True)
        return replace(design, layers=tuple(replace(x, name=entry.name, kind=entry.kind) for x, entry in pairs))


@dataclass(frozen=True)
class _BuiltInConfig:
    run: RunConfig = field(default_factory=lambda: RunConfig(device="cpu"))


def open_engine(
    model: PathLike | None,
    checkpoint: str | int,
    weights: Weights,
    overrides: Overrides,
    offload: bool,
    inpainter: str | Inpainter | None,
) -> Engine:
    """Open a run or an export, or the built-in splitter if `model` is None. Options without effect are refused."""
    if model is None:
        options = {"--checkpoint": checkpoint != "best", "weights": weights != "auto", "--offload": offload}
        idle = [name for name, given in options.items() if given] + sorted(named_keys(overrides) - SPLITTER_KEYS)
        if idle:
            raise UserError(f"{idle[0]} has no effect on the built-in splitter; name another model with --model")
        return SplitterEngine(None, command_runtime(load_config(_BuiltInConfig, overrides=overrides).run), inpainter)

    stored = Stored(model, checkpoint, weights, overrides, SAMPLING_KEYS)
    if stored.config.model.codec != "poster":
        if inpainter is not None:
            raise UserError(f"--inpainter is for the poster splitter; {model} fills in hidden parts by itself")
        return DiffusionEngine(stored, offload)
    idle = ["--offload"] if offload else sorted(stored.changed - SPLITTER_KEYS)
    if idle:
        raise UserError(f"{idle[0]} has no effect on the poster splitter {model}")
    return SplitterEngine(stored, stored.runtime(), inpainter)


@contextmanager
def _loading_model() -> Iterator[None]:
    """Turn a `UserError` in the block into a `ModelError`."""
    try:
        yield
    except UserError as error:
        raise ModelError(str(error)) from error
