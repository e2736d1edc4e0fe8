"""Stage 1: training the tokenizer, its discriminator and its companion prior, in the order that the phases give."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenizer_train.config import TrainConfig
from tokenizer_train.evaluation.monitor import Monitor
from tokenizer_train.models.generator import ImageGenerator
from tokenizer_train.models.other_quantizers import ResidualQuantizer
from tokenizer_train.models.prior import Prior
from tokenizer_train.models.quantizer import Quantizer
from tokenizer_train.models.tokenizer import Tokenizer
from tokenizer_train.phases.parsing import Target, parse_phases, parse_training_config_from_phases
from tokenizer_train.phases.plan import Plan
from tokenizer_train.stored import describe
from tokenizer_train.training.finetune import read_networks, start_with_classes
from tokenizer_train.training.gan import Adversary, adaptive_weight
from tokenizer_train.training.perceptual import PerceptualLoss
from tokenizer_train.training.restarts import CodeRestarts
from tokenizer_train.training.stage import Stage
from tokenizer_train.training.updater import Updater, modulation_parameters
from trainkeel.checkpoints import read_tree, write_tree
from trainkeel.errors import UserError
from trainkeel.seeding import seed_globals
from trainkeel.torch import Runtime, evaluating, mean_of
from trainkeel.vision import ImageData
from trainkeel.vision.data import data_identity, workers_for

log = logging.getLogger(__name__)
# For each network, whether a step with a given target updates it.
UPDATES: dict[str, Callable[[Target], bool]] = {
    "tokenizer": lambda t: t.DO_L1 or t.DO_L2 or t.DO_LPIPS or t.DO_GAN_G or t.DO_PRIOR_ENC,
    "discriminator": lambda t: t.DO_GAN_D,
    "prior": lambda t: t.DO_PRIOR_AR,
}


class _Carried:
    """The tokens and reconstructions that later steps of a cycle reuse, detached, for each accumulation chunk.

    They are part of the run's state, because a checkpoint can fall inside a cycle.
    """

    def __init__(self, runtime: Runtime, chunk: int, chunks: int) -> None:
        self.runtime = runtime
        self.name = f"rank{runtime.rank}-of-{runtime.size}-{chunks}x{chunk}"
        self.chunks: list[dict[str, Tensor]] = [{} for _ in range(chunks)]

    def clear(self) -> None:
        self.chunks = [{} for _ in self.chunks]

    def save_to(self, folder: Path) -> None:
        write_tree(folder, self.name, self.chunks)

    def load_from(self, folder: Path) -> None:
        # If the batch is now split in another way, there is no such file, and the outputs are computed again.
        if (folder / f"{self.name}.json").exists():
            saved = read_tree(folder, self.name)
            self.chunks = [{key: x.to(self.runtime.device) for key, x in chunk.items()} for chunk in saved]


def _warn_of_idle_networks(config: TrainConfig, plan: Plan) -> None:
    """Warn of each network that the model or a loss uses, but that no phase trains."""
    if config.run.init_from is not None:
        return
    flags = {flag for phase in plan.phases for target in phase.targets for flag, on in target._asdict().items() if on}
    for network, is_used, flag in (
        ("prologue", config.model.has_prologue, "DO_PRIOR_ENC"),
        ("companion prior", "DO_PRIOR_ENC" in flags, "DO_PRIOR_AR"),
        ("discriminator", "DO_GAN_G" in flags, "DO_GAN_D"),
    ):
        if is_used and flag not in flags:
            log.warning("phases has no %s, so the %s stays random", flag, network)


class TokenizerStage(Stage):
    """Trains a tokenizer. Each step has the losses of one `Target`, and updates the networks that they train.

    Args:
        config: The config of `train`.
        data: The training and held-out images.
        runtime: The device and the ranks.
        preset: The preset's name, to store with the model.
    """

    def __init__(self, config: TrainConfig, data: ImageData, runtime: Runtime, preset: str | None = None) -> None:
        super().__init__(config, runtime)
        self.config = config = dataclasses.replace(config, run=runtime.config, data=data.config)
        self.classes, device = data.classes, runtime.device
        phases = parse_phases(config.phases)
        _, with_prior, with_perceptual, with_gan, _ = parse_training_config_from_phases(phases)
        self.plan = Plan(phases, config.planned_steps, config.loss.gan_start)
        totals = {name: self._updates_until(name, self.plan.steps) for name in UPDATES}
        _warn_of_idle_networks(config, self.plan)

        seed_globals(config.run.seed, "init")  # The seed leaves out the rank, so all ranks start from the same weights.
        self.tokenizer = tokenizer = Tokenizer(config.model, data.train.shape, len(self.classes)).to(device)
        if config.model.variant == "post":
            for frozen in (tokenizer.enc, tokenizer.quantizer, tokenizer.dec):
                frozen.requires_grad_(False).eval()
        updaters: list[Updater[Any]] = [
            Updater("tokenizer", tokenizer, config.optimizer, totals["tokenizer"], config.decoder_lr)
        ]
        if with_gan:
            self.adversary = Adversary(config.discriminator, tokenizer.shape, runtime).to(device)
            updaters.append(
                Updater("discriminator", self.adversary, config.discriminator_optimizer, totals["discriminator"])
            )
        if with_prior:
            self.prior = Prior(config.prior, tokenizer.layout, len(self.classes)).to(device)
            self._nats = runtime.compiled(self.prior.nats)
            updaters.append(Updater("prior", self.prior, config.prior_optimizer, totals["prior"]))
        if with_perceptual:
            self.perceptual = PerceptualLoss(config.loss, tokenizer.shape).to(device)
        for updater in updaters:
            updater.overlap(config.accumulation, modulation_parameters(updater.model))
        self.updaters = {updater.name: updater for updater in updaters}
        self._quantize, self._render = runtime.compiled(tokenizer.quantize), runtime.compiled(tokenizer.render)
        books = {"codes": tokenizer.quantizer} if isinstance(tokenizer.quantizer, Quantizer | ResidualQuantizer) else {}
        if config.model.has_prologue:
            books["prologue_codes"] = tokenizer.semantic_quantizer
        self.restarts = {
            name: CodeRestarts(name, book, config.restart, totals["tokenizer"], runtime) for name, book in books.items()
        }
        self.carried = _Carried(runtime, self.micro_batch_size, config.accumulation)

        self._change_of_size = data.train.change_of_size()
        self.open_batches(data.train, workers_for(data.train, data.config.workers))
        self._batch: tuple[int, dict[str, Tensor]] = (0, {})  # The number of the current batch, and the batch.
        self.check_sampling(tokenizer)
        self.monitor = Monitor(config, runtime, data.validation, tokenizer.shape, config.eval.reconstruction_reference)

        self.state = {name: part for updater in updaters for name, part in updater.state.items()}
        self.state = {**self.state, **self.restarts, "carried": self.carried, "plan": self.plan}
        self.info = describe(1, tokenizer, self.classes, self.prior if with_prior else None, self.classes, preset)
        self.identity = data_identity(data)
        self.metric_modes = self.monitor.modes(tokenizer=True, prior=with_prior)

    def initialise(self) -> None:
        path, wanted = self.config.run.init_from, set(self.config.init_parts)
        if self.config.model.variant == "post" and not (path and {"encoder", "decoder"} <= wanted):
            raise UserError("model.variant=post adds a prologue to a trained 2d tokenizer: set run.init_from to one")
        if path is None:
            return
        parts, classes = read_networks(path, self.updaters)
        if "tokenizer" not in parts:
            raise UserError(f"run.init_from={path} holds no tokenizer")
        tokenizer_weights = {
            key: x
            for key, x in parts.pop("tokenizer").items()
            if ("decoder" if key.startswith("dec.") else "encoder") in wanted
        }
        parts = {name: weights for name, weights in parts.items() if name in wanted}
        if tokenizer_weights:
            parts["tokenizer"] = tokenizer_weights
        for name, updater in self.updaters.items():
            anew = [f"all of the {name}"]
            if name in parts:
                anew = start_with_classes(updater.model, self.classes, name, path, parts[name], classes.get(name, ()))
                updater.restart_average()
            self.initialised_anew[name] = anew
        if self.config.model.variant == "post":
            for key in self.initialised_anew["tokenizer"]:
                if key in self.tokenizer.state_dict() and not key.startswith("semantic_"):
                    raise UserError(f"run.init_from={path} has no fitting {key}, which the variant post keeps frozen")

    def _updates_until(self, network: str, step: int) -> int:
        """Count the steps from 1 to `step` that update a network."""
        return self.plan.count(lambda _, target: UPDATES[network](target), step)

    def prepare(self, folder: Path | None) -> None:
        if self._change_of_size:
            log.info("%s", self._change_of_size)
        # Restoring an extended run can have moved the plan's boundaries, and with them the lengths of the schedules.
        for name, updater in self.updaters.items():
            updater.total = self._updates_until(name, self.plan.steps)
        for restarts in self.restarts.values():
            restarts.total = self.updaters["tokenizer"].total

    def step(self, step: int) -> Mapping[str, Any]:
        _, target = self.plan.at(step)
        self.plan.done = step
        batch_number = self.plan.count(lambda entry, _: entry == 0, step)
        if self._batch[0] != batch_number:
            self._batch = batch_number, self.batches.at(batch_number)
        batch = self._batch[1]
        labels = self.drop_labels(batch["labels"], len(self.classes))
        chunks = zip(
            batch["images"].split(self.micro_batch_size),
            labels.split(self.micro_batch_size),
            self.carried.chunks,
            strict=True,
        )
        values = mean_of([self._gradients(target, step, *chunk) for chunk in chunks])
        for name, is_updated in UPDATES.items():
            if not is_updated(target):
                continue
            count = self._updates_until(name, step)
            values |= self.update(self.updaters[name], count, step)
            if name == "tokenizer":
                for restarts in self.restarts.values():
                    values |= restarts.after_update(count)
        if step == self.plan.steps or self.plan.at(step + 1)[0] == 0:  # The next step draws a new batch.
            self.carried.clear()
        return values

    def _gradients(
        self, target: Target, step: int, images: Tensor, labels: Tensor, carried: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Accumulate one chunk's gradients in each network that the target updates, and return the values to log."""
        values: dict[str, Tensor] = {}
        losses: dict[str, Tensor] = {}
        with self.runtime.autocast():
            if UPDATES["tokenizer"](target):
                losses["tokenizer"] = self._tokenizer_loss(target, images, labels, carried, values)
            with torch.no_grad():
                if "tokens" not in carried and (target.DO_GAN_D or target.DO_PRIOR_AR):
                    carried["tokens"] = self.tokenizer.encode(images, labels)
                if "fake" not in carried and target.DO_GAN_D:
                    carried["fake"] = self.tokenizer.decode(carried["tokens"], labels).contiguous()
            if target.DO_GAN_D:
                with_r1 = step % self.config.discriminator.r1_every == 0
                found = self.adversary.discriminator_loss(images, carried["fake"], with_r1)
                losses["discriminator"] = self.config.discriminator.weight * found.total
                values |= {"loss/discriminator": found.adversarial, "loss/lecam": found.lecam}
                values["discriminator/real"] = found.real_logits.mean()
                values["discriminator/fake"] = found.fake_logits.mean()
                if found.r1 is not None:
                    values["loss/r1"] = found.r1
            if target.DO_PRIOR_AR:
                nats = self._nats(carried["tokens"], labels, None, self.draw_visual_dropout(carried["tokens"]))
                losses["prior"] = values["loss/prior"] = nats.mean()
        for name, loss in losses.items():
            self.updaters[name].backward(loss / self.config.accumulation)
        return values

    def _tokenizer_loss(
        self, target: Target, images: Tensor, labels: Tensor, carried: dict[str, Tensor], values: dict[str, Tensor]
    ) -> Tensor:
        """Return the tokenizer's weighted loss. Its terms are put into `values`, and its outputs into `carried`."""
        weights = self.config.loss
        encoding = self._quantize(images, labels)
        carried["tokens"] = tokens = encoding.tokens

        def term(name: str, weight: float | Tensor, value: Tensor) -> Tensor:
            values[f"loss/{name}"] = value
            return weight * value

        loss = images.new_zeros(())
        if target.DO_AE:
            fake = self._render(encoding.visual.codes, labels)
            carried["fake"] = fake.detach().contiguous()
            error = fake - images
            if weights.forgive_overshoot:  # Passing black or white does no harm, since every use clamps the output.
                error = error.masked_fill((images.abs() >= 1) & (error * images > 0), 0)
            if target.DO_L2:
                loss = loss + term("l2", weights.l2, error.square().mean())
            if target.DO_L1:
                loss = loss + term("l1", weights.l1, error.abs().mean())
            if target.DO_LPIPS:
                loss = loss + term("perceptual", weights.perceptual, self.perceptual(fake, images))
            if target.DO_GAN_G:
                gan_loss = self.adversary.generator_loss(fake)
                balance: float | Tensor = 1.0
                if weights.adaptive_gan and loss.requires_grad:
                    balance = adaptive_weight(loss, gan_loss, self.tokenizer.dec.get_parameter("out.weight"))
                loss = loss + term("gan", weights.gan * balance, gan_loss)
            loss = loss + term("quantizer", weights.quantizer, encoding.visual.loss)
            if "codes" in self.restarts:
                self.restarts["codes"].observe(encoding.visual)
        if target.DO_PRIOR_ENC:
            assert encoding.prologue is not None
            self.restarts["prologue_codes"].observe(encoding.prologue)
            nats = self._nats(tokens, labels, encoding.prologue.one_hot, self.draw_visual_dropout(tokens))
            shares = nats.mean(0) / nats.shape[1]  # Each position's share of the mean loss, [length].
            prologue_length = len(shares) - self.tokenizer.layout.visual_length
            loss = loss + term("prior_prologue", weights.prior_prologue, shares[:prologue_length].sum())
            loss = loss + term("prior_visual", weights.prior_visual, shares[prologue_length:].sum())
            if weights.prologue_diversity:
                information = self.tokenizer.semantic_quantizer.information(encoding.prologue.latents)
                loss = loss + term("prologue_diversity", weights.prologue_diversity, -information)
        return loss

    def evaluate(self, step: int) -> Mapping[str, Any]:
        tokenizer = self.updaters["tokenizer"].best
        if "prior" not in self.updaters:
            with evaluating(tokenizer):
                return self.monitor.tokenizer(tokenizer)
        prior = self.updaters["prior"].best
        with evaluating(tokenizer, prior):
            # A companion prior that has never seen a label can only be asked for the null class.
            classes = self.classes if self.config.label_dropout < 1 else ()
            return self.monitor.tokenizer(tokenizer, ImageGenerator(tokenizer, prior, classes, self.config.sampling))
