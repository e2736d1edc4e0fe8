"""Stage 1: the tokenizer, its discriminator and its companion prior, in the order that the phases give."""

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
from tokenizer_train.models.prior import Prior
from tokenizer_train.models.tokenizer import Tokenizer
from tokenizer_train.stored import describe
from tokenizer_train.training.finetune import read_networks, start_from
from tokenizer_train.training.gan import Adversary, adaptive_weight
from tokenizer_train.training.perceptual import PerceptualLoss
from tokenizer_train.training.phases import Plan, Target, parse_phases, parse_training_config_from_phases
from tokenizer_train.training.restarts import CodeRestarts
from tokenizer_train.training.stage import Stage
from tokenizer_train.training.updater import Updater
from trainkeel.checkpoints import read_tree, write_tree
from trainkeel.errors import UserError
from trainkeel.seeding import seed_globals
from trainkeel.torch import Batches, Runtime, evaluating, mean_of
from trainkeel.vision import ImageData
from trainkeel.vision.data import data_identity

log = logging.getLogger(__name__)
MOVES: dict[str, Callable[[int, Target], bool]] = {
    "tokenizer": lambda _, t: t.DO_L1 or t.DO_L2 or t.DO_LPIPS or t.DO_GAN_G or t.DO_PRIOR_ENC,
    "discriminator": lambda _, t: t.DO_GAN_D,
    "prior": lambda _, t: t.DO_PRIOR_AR,
}


class _Carried:
    """The detached outputs that a cycle's later steps reuse, by chunk. A checkpoint can fall inside a cycle."""

    def __init__(self, runtime: Runtime, chunk: int, chunks: int) -> None:
        self.runtime, self.name = runtime, f"rank{runtime.rank}-of-{runtime.size}-{chunks}x{chunk}"
        self.chunks: list[dict[str, Tensor]] = [{} for _ in range(chunks)]

    def clear(self) -> None:
        self.chunks = [{} for _ in self.chunks]

    def save_to(self, folder: Path) -> None:
        write_tree(folder, self.name, self.chunks)

    def load_from(self, folder: Path) -> None:
        if (folder / f"{self.name}.json").exists():  # With the batch split in another way they are computed again.
            saved = read_tree(folder, self.name)
            self.chunks = [{key: x.to(self.runtime.device) for key, x in chunk.items()} for chunk in saved]


def _warn_of_idle_networks(config: TrainConfig, plan: Plan) -> None:
    flags = {flag for phase in plan.phases for target in phase.targets for flag, on in target._asdict().items() if on}
    needs = {
        "DO_PRIOR_ENC": config.model.has_prologue,
        "DO_PRIOR_AR": "DO_PRIOR_ENC" in flags,
        "DO_GAN_D": "DO_GAN_G" in flags,
    }
    networks = {"DO_PRIOR_ENC": "prologue", "DO_PRIOR_AR": "companion prior", "DO_GAN_D": "discriminator"}
    for flag in (flag for flag, needed in needs.items() if needed and flag not in flags):
        if config.run.init_from is None:
            log.warning("phases has no %s, so the %s stays random", flag, networks[flag])


class TokenizerStage(Stage):
    def __init__(self, config: TrainConfig, data: ImageData, runtime: Runtime, preset: str | None = None) -> None:
        super().__init__(config, runtime)
        self.config = config = dataclasses.replace(config, run=runtime.config, data=data.config)
        self.classes, device, phases = data.classes, runtime.device, parse_phases(config.phases)
        _, with_prior, with_perceptual, with_gan, _ = parse_training_config_from_phases(phases)
        self.plan = Plan(phases, config.planned_steps, config.loss.gan_start)
        totals = {name: self.plan.count(moves, self.plan.steps) for name, moves in MOVES.items()}
        _warn_of_idle_networks(config, self.plan)

        seed_globals(config.run.seed, "init")  # Without the rank: all start from the same weights.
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
        self.updaters = {updater.name: updater for updater in updaters}
        self._quantize, self._render = runtime.compiled(tokenizer.quantize), runtime.compiled(tokenizer.render)
        books = {"codes": tokenizer.quantizer}
        books |= {"prologue_codes": tokenizer.semantic_quantizer} if config.model.has_prologue else {}
        self.restarts = {
            name: CodeRestarts(name, book, config.restart, totals["tokenizer"], runtime) for name, book in books.items()
        }
        self.carried = _Carried(runtime, self.chunk, config.accumulation)

        loading: dict[str, Any] = {"workers": data.config.workers, "device": device, "ranks": runtime}
        self.batches: Batches = Batches(data.train, config.batch_size, seed=config.run.seed, **loading)
        self._batch: tuple[int, dict[str, Tensor]] = (0, {})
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
        parts = {name: weights for name, weights in parts.items() if name in wanted | {"tokenizer"}}
        halves = parts.pop("tokenizer").items()
        if weights := {key: x for key, x in halves if ("decoder" if key.startswith("dec.") else "encoder") in wanted}:
            parts["tokenizer"] = weights
        for name, updater in self.updaters.items():
            anew = [f"all of the {name}"]
            if name in parts:
                anew = start_from(updater.model, self.classes, name, path, parts[name], classes.get(name, ()))
                updater.restart_average()
            self.initialised_anew[name] = anew
        if self.config.model.variant == "post":
            for key in self.initialised_anew["tokenizer"]:
                if key in self.tokenizer.state_dict() and not key.startswith("semantic_"):
                    raise UserError(f"run.init_from={path} has no fitting {key}, which the variant post keeps frozen")

    def prepare(self, folder: Path | None) -> None:
        for name, updater in self.updaters.items():  # Now that the plan knows how far the run has come.
            updater.total = self.plan.count(MOVES[name], self.plan.steps)
        for restarts in self.restarts.values():
            restarts.total = self.updaters["tokenizer"].total

    def step(self, step: int) -> Mapping[str, Any]:
        entry, target = self.plan.at(step)
        self.plan.done = step
        number = self.plan.count(lambda entry, _: entry == 0, step)
        if self._batch[0] != number:
            self._batch = number, self.batches.at(number)
        batch = self._batch[1]
        labels = self.drop_labels(batch["labels"], len(self.classes))
        chunks = zip(batch["images"].split(self.chunk), labels.split(self.chunk), self.carried.chunks, strict=True)
        values = mean_of([self._gradients(target, step, *chunk) for chunk in chunks])
        for name, moves in MOVES.items():
            if moves(entry, target):
                count = self.plan.count(moves, step)
                values |= self.update(self.updaters[name], count, step)
                for restarts in self.restarts.values() if name == "tokenizer" else ():
                    values |= restarts.after_update(count)
        if step == self.plan.steps or self.plan.at(step + 1)[0] == 0:
            self.carried.clear()
        return values

    def _gradients(
        self, target: Target, step: int, images: Tensor, labels: Tensor, carried: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Add one chunk's gradients to each network that the target moves."""
        values: dict[str, Tensor] = {}
        losses: dict[str, Tensor] = {}
        with self.runtime.autocast():
            if MOVES["tokenizer"](0, target):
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
                values |= {
                    "discriminator/real": found.real_logits.mean(),
                    "discriminator/fake": found.fake_logits.mean(),
                }
                values |= {} if found.r1 is None else {"loss/r1": found.r1}
            if target.DO_PRIOR_AR:
                tokens = carried["tokens"]
                losses["prior"] = values["loss/prior"] = self._nats(
                    tokens, labels, None, self.hidden_rows(tokens)
                ).mean()
        for name, loss in losses.items():
            self.updaters[name].backward(loss / self.config.accumulation)
        return values

    def _tokenizer_loss(
        self, target: Target, images: Tensor, labels: Tensor, carried: dict[str, Tensor], values: dict[str, Tensor]
    ) -> Tensor:
        weights, encoding = self.config.loss, self._quantize(images, labels)
        carried["tokens"] = tokens = encoding.tokens

        def term(name: str, weight: float | Tensor, value: Tensor) -> Tensor:
            values[f"loss/{name}"] = value
            return weight * value

        loss = images.new_zeros(())
        if target.DO_AE:
            fake = self._render(encoding.visual.codes, labels)
            carried["fake"], error = fake.detach().contiguous(), fake - images
            if weights.forgive_overshoot:  # Every use of the output clamps it.
                error = error.masked_fill((images.abs() >= 1) & (error * images > 0), 0)
            if target.DO_L2:
                loss = loss + term("l2", weights.l2, error.square().mean())
            if target.DO_L1:
                loss = loss + term("l1", weights.l1, error.abs().mean())
            if target.DO_LPIPS:
                loss = loss + term("perceptual", weights.perceptual, self.perceptual(fake, images))
            if target.DO_GAN_G:
                fooling, last = self.adversary.generator_loss(fake), self.tokenizer.dec.get_parameter("out.weight")
                balance = adaptive_weight(loss, fooling, last) if weights.adaptive_gan and loss.requires_grad else 1.0
                loss = loss + term("gan", weights.gan * balance, fooling)
            loss = loss + term("quantizer", weights.quantizer, encoding.visual.loss)
            self.restarts["codes"].observe(encoding.visual)
        if target.DO_PRIOR_ENC:
            assert encoding.prologue is not None
            self.restarts["prologue_codes"].observe(encoding.prologue)
            nats = self._nats(tokens, labels, encoding.prologue.one_hot, self.hidden_rows(tokens))
            shares, split = nats.mean(0) / nats.shape[1], nats.shape[1] - self.tokenizer.layout.visual_length
            loss = loss + term("prior_prologue", weights.prior_prologue, shares[:split].sum())
            loss = loss + term("prior_visual", weights.prior_visual, shares[split:].sum())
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
            # A companion that never saw a label can only be asked for the null class.
            classes = self.classes if self.config.label_dropout < 1 else ()
            return self.monitor.tokenizer(tokenizer, ImageGenerator(tokenizer, prior, classes, self.config.sampling))
