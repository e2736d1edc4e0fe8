"""The trainer of the diffusion models. It trains all weights of a pixel model, or the LoRAs of a FLUX model."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from layered_flux.config import TrainConfig
from layered_flux.data.batches import batch_indices, noisy_batch
from layered_flux.data.cache import ExampleCache
from layered_flux.data.sources import Designs, read_ahead, spread
from layered_flux.designs.boxes import FIRST_LAYER
from layered_flux.designs.design import Design
from layered_flux.designs.sheets import design_rows
from layered_flux.evaluation.published_scores import NAMES, Scores, mean_scores, score_design
from layered_flux.formats.files import DesignFiles
from layered_flux.formats.samples import Sample
from layered_flux.models.inputs import Example
from layered_flux.models.network import Network
from layered_flux.models.tuning import TrainableLoras
from layered_flux.stored import INFO, PART, Stored, dtype_of, new_model
from layered_flux.synthesis.generator import DesignGenerator
from layered_flux.training.updater import Updater
from trainkeel.errors import UserError
from trainkeel.logs import Image, phase
from trainkeel.ranks import Ranks
from trainkeel.seeding import seed_globals
from trainkeel.torch import Runtime, evaluating, mean_of, shard, start_from
from trainkeel.torch.distributed import outer_weights
from trainkeel.training import Trainer, usable_cores


def metric_name(score: str) -> str:
    """Return the logged name of a published score, such as `eval/layer_psnr` for `Layer PSNR`."""
    return f"eval/{score.lower().replace(' ', '_')}"


def _check_layers(designs: Designs, slots: int) -> None:
    """Refuse designs with too many layers, where that is known without decoding. Encoding refuses the rest."""
    most, name = 0, ""
    if isinstance(designs, DesignGenerator):
        name = "synth"
        most = designs.config.elements[1] + (designs.config.text > 0) + ("photos" in designs.assets)
    elif isinstance(designs, DesignFiles):
        samples = (item for _, item in designs.items if isinstance(item, Sample))
        most, name = max(((len(sample.entries), str(sample.folder)) for sample in samples), default=(0, ""))
    if most > slots - FIRST_LAYER:
        raise UserError(f"{name} has up to {most} layers, but model.slots={slots} holds {slots - FIRST_LAYER}")


def _used_first(network: Network) -> Iterator[nn.Parameter]:
    """Yield the parameters that a forward pass uses before the backbone's blocks, in the order of their use."""
    yield network.backbone.layer_pe
    if network.adapter:
        yield from network.adapter.parameters()
    if network.head:
        yield from network.head.image_embedder.parameters()
        yield from network.head.box_embedder.parameters()


class LayerTrainer(Trainer):
    """Trains a `LayeredFlux` on `designs` by flow matching, and scores it on the held-out designs `held`."""

    info = INFO
    shardable = True

    def __init__(self, config: TrainConfig, designs: Designs, held: Designs, runtime: Runtime) -> None:
        self.ranks = self.runtime = runtime
        self.designs, self.held = designs, held
        # A sharded network needs all ranks in every pass, so each rank then scores all designs.
        self._scorers = Ranks() if runtime.sharded else runtime
        if config.run.strategy == "fsdp" and config.model.codec != "vae" and config.optimizer.name == "prodigy":
            raise UserError("optimizer.name=prodigy needs whole weights; with run.strategy=fsdp use adamw or muon")
        self.metric_modes = {metric_name(name): "max" for name in NAMES}
        for some in (designs, held):
            _check_layers(some, config.model.slots)
        self.share = runtime.share(config.batch_size, parts=config.accumulation)
        workers = config.data.workers
        if workers == "auto":  # With small pictures, threads would only wait for the GIL.
            workers = min(8, usable_cores()) if config.model.size > 128 else 0
        self.workers: int = workers
        self.config = config = replace(config, run=runtime.config, data=replace(config.data, workers=workers))

        seed_globals(config.run.seed, "weights")
        self.model = new_model(config, runtime.device, dtype_of(runtime), on_host=runtime.sharded)
        # Check now, because repairing a file after the run has begun would count as a change of data.
        if isinstance(held, DesignFiles):
            runtime.on_all(self._check_held_out)
        network = self.model.network.train()
        self.tuned = TrainableLoras(network, config.lora) if config.model.codec == "vae" else None
        trunks = [trunk for trunk in (network.backbone, network.adapter) if trunk]
        for trunk in trunks:
            trunk.gradient_checkpointing = config.gradient_checkpointing
        # A fine-tune shards only the frozen weights. Its LoRAs are small, and Prodigy needs them whole.
        loras = [p for p in network.parameters() if self.tuned and p.requires_grad]
        for parameter in loras:
            parameter.data = parameter.data.to(runtime.device)
        shards = shard(network, [block for trunk in trunks for block in trunk.blocks], runtime, loras)

        self.updater = Updater(PART, shards, config.optimizer, config.run.steps)
        self.updater.overlap(config.accumulation, _used_first(shards))
        self.state = {**self.updater.state, PART: self.tuned or shards}
        self.identity = {"data.source": designs.fingerprint, "data.eval_source": held.fingerprint}
        if self.tuned:
            from layered_flux.models.pretrained import base_identity

            self.identity = {**self.identity, **base_identity(config.base)}
        self.cache: ExampleCache | None = None
        self._loss = runtime.compiled(network.loss)

    def initialise(self) -> None:
        """Load the weights of `run.init_from`, if it is set."""
        origin = self.config.run.init_from
        if origin is None:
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
        """Encode the training designs into the cache, and then unload the text encoders."""
        config, prompts = self.config, self.model.prompts
        if not config.data.cache or folder is None:
            return
        key = [self.identity, config.model.size, config.run.precision]
        self.cache = ExampleCache(folder / "cache" / "examples", key, len(self.designs), self._encode, self.runtime)
        if prompts is not None:
            # Encode the prompts of the evaluations while the encoders are loaded.
            for caption in ("", *(design.caption for design in self._scored())):
                prompts(caption, config.model.text_length)
            prompts.unload()

    def _encode(self, indices: Sequence[int]) -> Iterator[Example]:
        return map(self.model.example, read_ahead(self.designs, indices, self.workers))

    def step(self, step: int) -> dict[str, Any]:
        config, cache = self.config, self.cache
        indices, seeds = batch_indices(step, config, len(self.designs), cache.lengths if cache else None)
        first = self.runtime.rank * self.share
        size, chunks = self.share // config.accumulation, []
        for start in range(first, first + self.share, size):
            chunk = indices[start : start + size].tolist()
            with phase("data wait"):
                examples = [cache[index] for index in chunk] if cache else list(self._encode(chunk))
                batch = noisy_batch(examples, seeds[start : start + size], config, self.model)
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
        """Yield this rank's share of the designs that are scored during training."""
        indices = spread(len(self.held), self.config.eval.designs)
        return read_ahead(self.held, indices[self._scorers.rank :: self._scorers.size], self.workers)

    def evaluate(self, step: int) -> dict[str, Any]:
        """Return the published scores on the held-out designs, and pictures of the predicted and true layers."""

        def score() -> tuple[Scores, dict[int, tuple[Design, Design]]]:
            scores: Scores = []
            shown = {}
            for number, truth in enumerate(self._scored()):
                result = self.model.decompose(truth.image, truth.boxes, truth.caption, seed=self.config.run.seed)
                scores += score_design(truth, result, result.boxes)
                position = number * self._scorers.size + self._scorers.rank
                if position < self.config.eval.shown:
                    shown[position] = result, truth
            return scores, shown

        with evaluating(self.model), outer_weights(self.model.network), self.runtime.autocast():
            by_rank = self._scorers.on_all(score)
        means = mean_scores([x for scores, _ in by_rank for x in scores])
        values: dict[str, Any] = {metric_name(name): mean for name, mean in means.items()}
        shown = {position: pair for _, pairs in by_rank for position, pair in pairs.items()}
        if shown:
            results, truths = zip(*(shown[position] for position in sorted(shown)), strict=True)
            values |= {"layers": Image(design_rows(results)), "true_layers": Image(design_rows(truths))}
        return values
