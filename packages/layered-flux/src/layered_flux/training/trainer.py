"""One trainer for both codecs: all weights of a pixel model, or the LoRAs of a FLUX."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from layered_flux.config import TrainConfig
from layered_flux.data.batches import designs_at, noised
from layered_flux.data.cache import ExampleCache
from layered_flux.data.sources import Designs, read_ahead, spread
from layered_flux.designs.boxes import FIRST_LAYER
from layered_flux.designs.design import Design
from layered_flux.designs.sheets import design_rows
from layered_flux.evaluation.published_scores import NAMES, Scores, score_design
from layered_flux.formats.files import DesignFiles
from layered_flux.formats.samples import Sample
from layered_flux.models.inputs import Example
from layered_flux.models.tuning import Tuned
from layered_flux.stored import INFO, PART, Stored, dtype_of, new_model
from layered_flux.synthesis.generator import DesignGenerator
from layered_flux.training.updater import Updater
from trainkeel.errors import UserError
from trainkeel.logs import Image
from trainkeel.ranks import Ranks
from trainkeel.seeding import seed_globals
from trainkeel.torch import Runtime, evaluating, mean_of, shard, start_from
from trainkeel.torch.distributed import outer_weights
from trainkeel.training import Trainer
from trainkeel.vision.sources import usable_cores


def metric_name(score: str) -> str:
    return f"eval/{score.lower().replace(' ', '_')}"


def _check_layers(designs: Designs, slots: int) -> None:
    """As far as it can be told without reading pictures; the rest is refused as it is encoded."""
    most, name = 0, ""
    if isinstance(designs, DesignGenerator):
        most, name = designs.config.elements[1] + (designs.config.text > 0) + ("photos" in designs.assets), "synth"
    elif isinstance(designs, DesignFiles):
        samples = (item for _, item in designs.items if isinstance(item, Sample))
        most, name = max(((len(sample.entries), str(sample.folder)) for sample in samples), default=(0, ""))
    if most > slots - FIRST_LAYER:
        raise UserError(f"{name} has up to {most} layers, but model.slots={slots} holds {slots - FIRST_LAYER}")


class LayerTrainer(Trainer):
    info, shardable = INFO, True

    def __init__(self, config: TrainConfig, designs: Designs, held: Designs, runtime: Runtime) -> None:
        self.ranks = self.runtime = runtime
        self.designs, self.held = designs, held
        self._scorers = Ranks() if runtime.sharded else runtime  # A sharded network runs on all ranks at once.
        if config.run.strategy == "fsdp" and config.model.codec != "vae" and config.optimizer.name == "prodigy":
            raise UserError("optimizer.name=prodigy needs whole weights; with run.strategy=fsdp use adamw or muon")
        self.metric_modes = {metric_name(name): "max" for name in NAMES}
        for some in (designs, held):
            _check_layers(some, config.model.slots)
        self.share = runtime.share(config.batch_size, parts=config.accumulation)
        workers = config.data.workers
        if workers == "auto":  # Small pictures keep threads waiting for the interpreter.
            workers = min(8, usable_cores()) if config.model.size > 128 else 0
        self.workers: int = workers
        self.config = config = replace(config, run=runtime.config, data=replace(config.data, workers=workers))
        seed_globals(config.run.seed, "weights")
        self.model = new_model(config, runtime.device, dtype_of(runtime), on_host=runtime.sharded)
        if isinstance(held, DesignFiles):  # Now: once a run has begun, mending a file would make it other data.
            runtime.on_all(self._check_held_out)
        network = self.model.network.train()
        self.tuned = Tuned(network, config.lora) if config.model.codec == "vae" else None
        trunks = [trunk for trunk in (network.backbone, network.adapter) if trunk]
        for trunk in trunks:
            trunk.gradient_checkpointing = config.gradient_checkpointing
        # A fine-tune shards what is frozen. Its LoRAs are small, and Prodigy needs them whole.
        loras = [p for p in network.parameters() if self.tuned and p.requires_grad]
        for parameter in loras:
            parameter.data = parameter.data.to(runtime.device)
        shards = shard(network, [block for trunk in trunks for block in trunk.blocks], runtime, loras)
        self.updater = Updater(PART, shards, config.optimizer, config.run.steps)
        self.state = {**self.updater.state, PART: self.tuned or shards}
        self.identity = {"data.source": designs.fingerprint, "data.eval_source": held.fingerprint}
        if self.tuned:
            from layered_flux.models.pretrained import base_identity

            self.identity = {**self.identity, **base_identity(config.base)}
        self.cache: ExampleCache | None = None
        self._loss = runtime.compiled(network.loss)

    def initialise(self) -> None:
        if (origin := self.config.run.init_from) is None:
            return
        stored, ours = Stored(origin), self.config.model
        if stored.config.model.codec != ours.codec:
            raise UserError(f"run.init_from={origin} has the {stored.config.model.codec} codec, not {ours.codec}")
        if self.tuned:
            self.tuned.start_from(stored.tuning(), origin)
            return
        for key in ("slots", "grid", "layers", "heads", "mlp_ratio", "pixel_dim"):
            if (theirs := getattr(stored.config.model, key)) != getattr(ours, key):
                raise UserError(f"run.init_from={origin} has model.{key}={theirs}, not {getattr(ours, key)}")
        start_from(self.updater.model, stored.read(PART), PART, origin)

    def prepare(self, folder: Path | None) -> None:
        config, prompts = self.config, self.model.prompts
        if not config.data.cache or folder is None:
            return
        key = [self.identity, config.model.size, config.run.precision]
        self.cache = ExampleCache(folder / "cache" / "examples", key, len(self.designs), self._encode, self.runtime)
        if prompts is not None:
            for caption in ("", *(design.caption for design in self._scored())):
                prompts(caption, config.model.text_length)
            prompts.unload()

    def _encode(self, indices: Sequence[int]) -> Iterator[Example]:
        return map(self.model.example, read_ahead(self.designs, indices, self.workers))

    def step(self, step: int) -> dict[str, Any]:
        config, cache = self.config, self.cache
        indices, seeds = designs_at(step, config, len(self.designs), cache.lengths if cache else None)
        first, size, chunks = self.runtime.rank * self.share, self.share // config.accumulation, []
        for start in range(first, first + self.share, size):
            mine = indices[start : start + size].tolist()
            examples = [cache[index] for index in mine] if cache else list(self._encode(mine))
            batch = noised(examples, seeds[start : start + size], config, self.model)
            with self.tuned.under_autocast() if self.tuned and config.run.precision == "bf16" else nullcontext():
                with self.runtime.autocast():
                    loss = self._loss(*batch).mean()
                self.updater.backward(loss / config.accumulation)
            chunks.append({"loss": loss.detach()})
        return mean_of(chunks) | self.updater.update(step)

    def _check_held_out(self) -> None:
        for design in self._scored():
            self.model._check_layers(len(design.layers), f"{design.name} has")

    def _scored(self) -> Iterator[Design]:
        """This rank's share of the designs that are scored during training."""
        indices = spread(len(self.held), self.config.eval.designs)
        return read_ahead(self.held, indices[self._scorers.rank :: self._scorers.size], self.workers)

    def evaluate(self, step: int) -> dict[str, Any]:
        def score() -> tuple[Scores, dict[int, tuple[Design, Design]]]:
            scores, shown = Scores(), {}
            for number, truth in enumerate(self._scored()):
                result = self.model.decompose(truth.image, truth.boxes, truth.caption, seed=self.config.run.seed)
                scores += score_design(truth, result, result.boxes)
                if (place := number * self._scorers.size + self._scorers.rank) < self.config.eval.shown:
                    shown[place] = result, truth
            return scores, shown

        with evaluating(self.model), outer_weights(self.model.network), self.runtime.autocast():
            found = self._scorers.on_all(score)
        values: dict[str, Any] = {metric_name(k): v for k, v in sum((x for x, _ in found), Scores()).means().items()}
        if shown := {place: pair for _, pairs in found for place, pair in pairs.items()}:
            for side, name in enumerate(("layers", "true_layers")):
                values[name] = Image(design_rows([shown[place][side] for place in sorted(shown)]))
        return values
