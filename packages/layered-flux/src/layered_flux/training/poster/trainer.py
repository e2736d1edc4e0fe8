"""The trainer of `model.codec=poster`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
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
from layered_flux.training.poster.examples import DesignExamples, Example
from layered_flux.training.poster.losses import finder_losses, matting_losses
from layered_flux.training.updater import Updater
from trainkeel.errors import UserError
from trainkeel.logs import Image, phase
from trainkeel.seeding import batch_at, derive_seed, seed_globals
from trainkeel.torch import Runtime, start_from
from trainkeel.training import Trainer

WINDOW = 96  # The uses of one design are spread over the time in which this many others are read.
MAX_SIDE = 1536  # Larger designs are scaled down to this, to bound the memory that the window takes.
# These scores are logged for a split with the true boxes, and for one in which the boxes are found.
WITH_BOXES = ("alpha_iou", "layer_psnr", "background_psnr", "good_layers")
WITHOUT_BOXES = ("alpha_iou", "f1", "order")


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
        scores = [*WITH_BOXES, *(f"found_{name}" for name in WITHOUT_BOXES)]
        self.metric_modes = {f"eval/{name}": "max" for name in scores}
        self._cached_read = lru_cache(2 * WINDOW)(self._read)

    def initialise(self) -> None:
        """Start from the weights of `run.init_from`, or from the shipped ones if `poster.pretrained` is set."""
        origin = self.config.run.init_from
        if origin is not None:
            stored = Stored(origin)
            if stored.config.model.codec != "poster":
                raise UserError(f"run.init_from={origin} has the {stored.config.model.codec} codec, not poster")
            start_from(self.networks, stored.read(PART), PART, origin)
        elif self.config.poster.pretrained:
            self.networks.load_state_dict(shipped_weights())

    def _read(self, position: int) -> tuple[DesignExamples, bool]:
        """Return the design at a position in the endless shuffled stream, and whether the finder may learn from it."""
        seed, source = self.config.run.seed, self.designs
        index = int(batch_at(position + 1, 1, len(source), seed)[0][0])
        rng = np.random.default_rng(derive_seed(seed, "generated", position))
        if self.generator and rng.random() < self.config.poster.generated:
            source, index = self.generator, position
        design = _bounded(source[index])
        # The generator's designs without kinds are drawings split into parts, and the finder must leave those whole.
        is_poster = not isinstance(source, DesignGenerator) or all(layer.kind for layer in design.layers)
        return DesignExamples(design), is_poster

    def _examples(self, step: int) -> tuple[list[Example], list[Example]]:
        """Return this rank's examples for the finder and for matting. They follow from the seed and the step alone."""
        config = self.config
        pages, layers = [], []
        first = (step - 1) * config.batch_size + self.runtime.rank * self.share
        for number in range(first, first + self.share):
            # Making or reading a design takes longer than learning from it, so each comes back a few times.
            position, use = divmod(number, config.poster.reuse)
            examples, is_poster = self._cached_read(position + use * WINDOW // config.poster.reuse)
            rng = np.random.default_rng(derive_seed(config.run.seed, "example", number))
            if is_poster:
                pages.append(examples.page(rng))
            if examples.mattes:
                layers += [examples.layer(rng) for _ in range(config.poster.layers)]
        return pages, layers

    def _batches(self, examples: Sequence[Example], key: str) -> Iterator[dict[str, Tensor]]:
        """Yield one batch for each shape that the array `key` has among the examples."""
        for shape in sorted({example[key].shape for example in examples}):
            with phase("data wait"):
                alike = [example for example in examples if example[key].shape == shape]
                arrays = {name: np.stack([example[name] for example in alike]) for name in alike[0]}
                batch = {name: torch.from_numpy(array).to(self.runtime.device) for name, array in arrays.items()}
            yield batch

    def step(self, step: int) -> dict[str, Any]:
        """Accumulate both networks' gradients over batches of one shape each, update once, and return the losses."""
        with phase("data wait"):
            pages, layers = self._examples(step)
        totals: dict[str, Tensor] = {}

        def accumulate(losses: dict[str, Tensor], count: int) -> None:
            means = {f"loss/{name}": values.sum() / count for name, values in losses.items()}
            total = torch.stack(list(means.values())).sum()
            total.backward()
            for name, value in {"loss": total, **means}.items():
                totals[name] = totals.get(name, 0) + value.detach()

        for batch in self._batches(pages, "page"):
            with self.runtime.autocast():
                losses = finder_losses(self.networks.finder, batch)
            accumulate(losses, self.share)
        for batch in self._batches(layers, "cues"):
            with self.runtime.autocast():
                losses = matting_losses(self.networks.matting, batch)
            accumulate(losses, self.share * self.config.poster.layers)
        with self.runtime.autocast():  # Muon's iterations need no more than bfloat16, and are a sixth of a step.
            return totals | self.updater.update(step)

    def evaluate(self, step: int) -> dict[str, Any]:
        """Split held-out designs with their true boxes and without any, and return the scores and sample images."""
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
            values["layers"] = Image(design_rows([result for result, _ in shown]))
            values["true_layers"] = Image(design_rows([truth for _, truth in shown]))
        return values


def _bounded(design: Design) -> Design:
    """Return the design, scaled down if a side is longer than `MAX_SIDE`."""
    return Frame(design.size, MAX_SIDE, 1).design(design) if max(design.size) > MAX_SIDE else design
