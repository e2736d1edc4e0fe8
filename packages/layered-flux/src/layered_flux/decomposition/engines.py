"""The two kinds of model behind `decompose`: a poster splitter, and a diffusion model. Each loads on first use."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from layered_flux.decomposition.inpainter import code_name, inpainter_identity, make_inpainter
from layered_flux.decomposition.input_image import Original, with_transparency
from layered_flux.decomposition.proposer import propose_boxes
from layered_flux.decomposition.requests import NamedBox, named_boxes, with_names
from layered_flux.designs.boxes import FIRST_LAYER
from layered_flux.designs.design import Design
from layered_flux.posters.filling.complete import Inpainter
from trainkeel.commands import Weights
from trainkeel.config import Overrides, RunConfig, load_config, named_keys
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.torch import Runtime

if TYPE_CHECKING:
    from layered_flux.stored import Stored

log = logging.getLogger(__name__)
FINDER = "splitter "  # Before the fingerprint, in the name of a splitter's finder.
BUILT_IN_KEYS = ("run.device",)


class ModelError(UserError):
    """A model cannot be loaded. That is no picture's fault, so it ends a batch."""


class Engine(Protocol):
    """What a job needs of a model.

    Attributes:
        inputs: The paths that it reads.
        seed: The seed for a command that gives none.
    """

    runtime: Runtime
    inputs: Sequence[object]
    seed: int
    reads_prompts: bool

    @property
    def settings(self) -> list[Any]:
        """All of the model that decides a result."""

    @property
    def finder(self) -> str:
        """A name for the way in which `find` works."""

    def find(self, original: Original, name: str) -> list[NamedBox]:
        """Return the boxes of the picture `name`, which came without any."""

    def completed(self, boxes: Sequence[NamedBox]) -> list[NamedBox]:
        """Return the boxes as they are to be stored."""

    def split(self, original: Original, boxes: Sequence[NamedBox], prompt: str, seed: int) -> Design:
        """Return the background and one layer for each box."""


def is_default_finder(name: str | None) -> bool:
    """Return whether boxes with this origin were found by a model's default, and not given or found by a user."""
    return name is not None and (name.startswith(FINDER) or name == code_name(propose_boxes))


class SplitterEngine:
    """The built-in poster splitter, or one that was fine-tuned."""

    reads_prompts = False

    def __init__(self, stored: "Stored | None", runtime: Runtime, inpainter: str | Inpainter | None) -> None:
        self.runtime, self._stored, self._inpainter = runtime, stored, inpainter
        self.inputs: Sequence[object] = stored.inputs if stored else ()
        self.seed = stored.config.run.seed if stored else 0
        self._inpainter_identity = None if inpainter is None else inpainter_identity(inpainter)

    @cached_property
    def _splitter(self) -> Any:
        if self._stored is not None:
            import torch

            stored = self._stored
            return _loaded(lambda: stored.model(self.runtime.device, torch.float32))
        from layered_flux.posters.splitter import load_splitter

        return _loaded(lambda: load_splitter(device=self.runtime.device))

    @property
    def settings(self) -> list[Any]:
        return [self._splitter.fingerprint, self._inpainter_identity]

    @property
    def finder(self) -> str:
        return f"{FINDER}{self._splitter.fingerprint}"

    def find(self, original: Original, name: str) -> list[NamedBox]:
        found = [{"box": box, "kind": kind} for box, kind in self._splitter.find_boxes(original.contrasted)]
        return named_boxes(found, "the boxes that were found")

    def completed(self, boxes: Sequence[NamedBox]) -> list[NamedBox]:
        return list(boxes)

    def split(self, original: Original, boxes: Sequence[NamedBox], prompt: str, seed: int) -> Design:
        if (inpainter := self._inpainter) is not None and self._splitter.inpainter is None:
            self._splitter.inpainter = _loaded(lambda: make_inpainter(inpainter))
        places, names, kinds = ([entry[column] for entry in boxes] for column in range(3))
        design = self._splitter.decompose(original.contrasted, places, prompt, names=names, kinds=kinds, seed=seed)
        return with_transparency(design, original)


class DiffusionEngine:
    """A pixel model or a FLUX."""

    finder = code_name(propose_boxes)

    def __init__(self, stored: "Stored", offload: bool) -> None:
        self._stored, self._offload = stored, offload
        self.runtime, self.seed = stored.runtime(), stored.config.run.seed
        self.inputs: Sequence[object] = stored.inputs
        self.reads_prompts = stored.config.model.codec == "vae"
        self.settings = [stored.fingerprint, self.runtime.config.precision]

    @cached_property
    def _model(self) -> Any:
        from layered_flux.stored import dtype_of

        model = _loaded(lambda: self._stored.model(self.runtime.device, dtype_of(self.runtime), self._offload))
        if model.prompts is not None:
            _loaded(lambda: model.prompts("", model.config.text_length))
        return model

    def find(self, original: Original, name: str) -> list[NamedBox]:
        found, limit = propose_boxes(original.flat), self._stored.config.model.slots - FIRST_LAYER
        if len(found) > limit:
            log.warning("%s: only the largest %d of %d boxes fit the model", name, limit, len(found))
        return named_boxes(found[:limit], "the boxes that were found")

    def completed(self, boxes: Sequence[NamedBox]) -> list[NamedBox]:
        return with_names(boxes)

    def split(self, original: Original, boxes: Sequence[NamedBox], prompt: str, seed: int) -> Design:
        design: Design = self._model.decompose(original.flat, [entry.box for entry in boxes], prompt, seed=seed)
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
    """Return the engine of a run or an export, or without one the built-in splitter. Idle options are refused."""
    if model is None:
        options = {"--checkpoint": checkpoint != "best", "weights": weights != "auto", "--offload": offload}
        if idle := [name for name, given in options.items() if given] + sorted(
            named_keys(overrides) - {*BUILT_IN_KEYS}
        ):
            raise UserError(f"{idle[0]} has no effect on the built-in splitter; name another model with --model")
        return SplitterEngine(None, Runtime(load_config(_BuiltInConfig, overrides=overrides).run), inpainter)

    # Imported here, since the other models' libraries take seconds to load.
    from layered_flux.stored import SAMPLING_KEYS, Stored

    stored = Stored(model, checkpoint, weights, overrides, SAMPLING_KEYS)
    if stored.config.model.codec != "poster":
        if inpainter is not None:
            raise UserError(f"--inpainter is for the poster splitter; {model} fills in hidden parts by itself")
        return DiffusionEngine(stored, offload)
    if idle := ["--offload"] * offload + sorted(stored.changed - {*BUILT_IN_KEYS}):
        raise UserError(f"{idle[0]} has no effect on the poster splitter {model}")
    return SplitterEngine(stored, stored.runtime(), inpainter)


def _loaded(load: Callable[[], Any]) -> Any:
    try:
        return load()
    except UserError as error:
        raise ModelError(str(error)) from error
