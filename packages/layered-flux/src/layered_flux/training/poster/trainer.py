"""The trainer of `model.codec=poster`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layered_flux.config import TrainConfig
from layered_flux.data.sources import Designs, spread
from layered_flux.designs.design import Design
from layered_flux.designs.frame import Frame
from layered_flux.designs.sheets import design_rows
from layered_flux.evaluation.layer_scores import DesignScore, compare, summarise
from layered_flux.posters.networks import PosterNetworks
from layered_flux.posters.splitter import PosterSplitter, shipped_weights
from layered_flux.stored import INFO, PART, Stored
from layered_flux.synthesis.generator import DesignGenerator
from layered_flux.training.poster.examples import Example, Lesson
from layered_flux.training.poster.losses import finder_losses, matting_losses
from layered_flux.training.updater import Updater
from trainkeel.errors import UserError
from trainkeel.logs import Image
from trainkeel.seeding import batch_at, derive_seed, seed_globals
from trainkeel.torch import Runtime, start_from
from trainkeel.training import Trainer

WINDOW = 96  # A design's uses are spread over the time in which so many others are read.
MAX_SIDE = 1536  # Larger designs are scaled down to this, to bound the memory that the window takes.
WITH_BOXES = ("alpha_iou", "layer_psnr", "background_psnr", "good_layers")
WITHOUT_BOXES = ("alpha_iou", "f1", "order")
Losses = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


class PosterTrainer(Trainer):
    """Trains the finder and the matting network side by side, on the same designs."""

    info = INFO

    def __init__(self, config: TrainConfig, designs: Designs, held: Designs, runtime: Runtime) -> None:
        self.ranks = self.runtime = runtime
        self.config = config = replace(config, run=runtime.config)
        self.designs, self.held = designs, held
        self.generator = DesignGenerator(config.synth) if config.poster.generated and config.data.source else None
        self.share = runtime.share(config.batch_size)
        seed_globals(config.run.seed, "weights")
        self.networks = PosterNetworks().to(runtime.device)
        self.updater = Updater(PART, self.networks, config.optimizer, config.run.steps)
        self.state = self.updater.state
        self.identity = {"data.source": designs.fingerprint, "data.eval_source": held.fingerprint}
        if self.generator:
            self.identity = {**self.identity, "synth": self.generator.recipe}
        self.metric_modes = {f"eval/{name}": "max" for name in (*WITH_BOXES, *(f"found_{x}" for x in WITHOUT_BOXES))}
        self._lesson = lru_cache(2 * WINDOW)(self._read)

    def initialise(self) -> None:
        if (origin := self.config.run.init_from) is not None:
            stored = Stored(origin)
            if stored.config.model.codec != "poster":
                raise UserError(f"run.init_from={origin} has the {stored.config.model.codec} codec, not poster")
            start_from(self.networks, stored.read(PART), PART, origin)
        elif self.config.poster.pretrained:
            self.networks.load_state_dict(shipped_weights())

    def _read(self, position: int) -> tuple[Lesson, bool]:
        """Return the design at a position in the endless row of them, and whether the finder should learn from it."""
        seed, source = self.config.run.seed, self.designs
        index = int(batch_at(position + 1, 1, len(source), seed)[0][0])
        rng = np.random.default_rng(derive_seed(seed, "generated", position))
        if self.generator and rng.random() < self.config.poster.generated:
            source, index = self.generator, position
        design = _bounded(source[index])
        # The generator's other designs are drawings in their parts, and the finder must leave a drawing whole.
        is_poster = not isinstance(source, DesignGenerator) or all(layer.kind for layer in design.layers)
        return Lesson(design), is_poster

    def _examples(self, step: int) -> tuple[list[Example], list[Example]]:
        """This rank's pages and layers. They follow from the seed and the step alone."""
        config, pages, layers = self.config, [], []
        first = (step - 1) * config.batch_size + self.runtime.rank * self.share
        for number in range(first, first + self.share):
            # Making or reading a design takes longer than learning from it, so each comes back a few times.
            position, use = divmod(number, config.poster.reuse)
            lesson, is_poster = self._lesson(position + use * WINDOW // config.poster.reuse)
            rng = np.random.default_rng(derive_seed(config.run.seed, "example", number))
            if is_poster:
                pages.append(lesson.page(rng))
            if lesson.mattes:
                layers += [lesson.layer(rng) for _ in range(config.poster.layers)]
        return pages, layers

    def _batches(self, examples: Sequence[Example], key: str) -> Iterator[dict[str, Tensor]]:
        """One batch for each shape that `key` has among the examples."""
        for shape in sorted({example[key].shape for example in examples}):
            alike = [example for example in examples if example[key].shape == shape]
            arrays = {name: np.stack([example[name] for example in alike]) for name in alike[0]}
            yield {name: torch.from_numpy(array).to(self.runtime.device) for name, array in arrays.items()}

    def step(self, step: int) -> dict[str, Any]:
        pages, layers = self._examples(step)
        tasks: list[tuple[Losses, Iterator[dict[str, Tensor]], int]] = [
            (partial(finder_losses, self.networks.finder), self._batches(pages, "page"), self.share),
            (
                partial(matting_losses, self.networks.matting),
                self._batches(layers, "cues"),
                self.share * self.config.poster.layers,
            ),
        ]
        totals: dict[str, Tensor] = {}
        for losses_of, batches, count in tasks:
            for batch in batches:
                with self.runtime.autocast():
                    losses = {f"loss/{name}": x.sum() / count for name, x in losses_of(batch).items()}
                losses = {"loss": torch.stack(list(losses.values())).sum(), **losses}
                losses["loss"].backward()
                totals |= {name: totals.get(name, 0) + x.detach() for name, x in losses.items()}
        with self.runtime.autocast():  # Muon's iterations need no more than bfloat16, and are a sixth of a step.
            return totals | self.updater.update(step)

    def evaluate(self, step: int) -> dict[str, Any]:
        """Split held-out designs with their true boxes and without any."""
        splitter = PosterSplitter(self.networks)
        indices = spread(len(self.held), self.config.eval.designs)

        def split() -> dict[int, tuple[DesignScore, DesignScore, tuple[Design, Design] | None]]:
            results = {}
            for place in range(self.runtime.rank, len(indices), self.runtime.size):
                truth = _bounded(self.held[indices[place]])
                given, found = splitter.decompose(truth.image, truth.boxes), splitter.decompose(truth.image)
                shown = (given, truth) if place < self.config.eval.shown else None
                results[place] = compare(truth, given, True), compare(truth, found, False), shown
            return results

        results = {place: result for part in self.runtime.on_all(split) for place, result in part.items()}
        if not results:
            return {}
        given, found, pairs = zip(*(results[place] for place in sorted(results)), strict=True)
        values: dict[str, Any] = {}
        for prefix, scores, names in (("eval/", given, WITH_BOXES), ("eval/found_", found, WITHOUT_BOXES)):
            values |= {prefix + name: value for name, value in summarise(scores).items() if name in names}
        if shown := [pair for pair in pairs if pair]:
            for side, name in enumerate(("layers", "true_layers")):
                values[name] = Image(design_rows([pair[side] for pair in shown]))
        return values


def _bounded(design: Design) -> Design:
    return Frame(design.size, MAX_SIDE, 1).design(design) if max(design.size) > MAX_SIDE else design
