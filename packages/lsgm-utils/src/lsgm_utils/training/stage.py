"""What the trainers of both stages share: the order of work in a step, and the step's noise."""

import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lsgm_utils.config import KLConfig, StageConfig
from lsgm_utils.evaluation.monitor import Monitor
from lsgm_utils.models.normalisation import running_statistics
from lsgm_utils.models.prior import ScorePrior
from lsgm_utils.models.vae import VAE
from lsgm_utils.probability.tensors import Shape
from lsgm_utils.stored import Stored
from lsgm_utils.training.balancing import kl_coeff
from lsgm_utils.training.skipping import Guard
from lsgm_utils.training.updater import Updater
from trainkeel.errors import UserError
from trainkeel.seeding import derive_seed
from trainkeel.torch import BatchTrainer, Runtime, mean_of, start_from

log = logging.getLogger(__name__)
Batch = Mapping[str, Tensor]
BUILT_IN = ("light", "nvae", "mlp", "ncsnpp")  # The values of `model.backbone` that name no network of a user's.
M = TypeVar("M", bound=nn.Module)


class Stage(BatchTrainer):
    """The base class of both stages' trainers.

    A subclass declares the noise that an example needs, calls `register_updaters` and `register_monitor`, and
    implements `backward`.

    Attributes:
        normal: The shapes of an example's Gaussian noise, by the name that the noise has in a batch.
        uniform: The same for uniform noise. An empty shape stands for a diffusion time.
    """

    def __init__(self, config: StageConfig, runtime: Runtime) -> None:
        super().__init__(runtime, config.batch_size, config.accumulation, config.run.seed)
        self.normal: dict[str, Shape] = {}
        self.uniform: dict[str, Shape] = {}
        self._common = config

    def place(self, network: M) -> M:
        """Move a network to the device and give it rank 0's weights, since a user's own may differ between ranks."""
        for tensor in network.to(self.runtime.device).state_dict().values():
            self.runtime.broadcast(tensor)
        return network

    def register_updaters(self, updaters: Sequence[Updater[Any]]) -> None:
        """Set the networks that each step updates, and build the guard and the run's state from them."""
        self.updaters = updaters
        # A user's network may checkpoint reentrantly, or skip layers on some ranks, which would put its buckets and
        # BatchNorm's statistics into another order there. Its gradients are averaged after the backward pass.
        if all(updater.model.config.backbone in BUILT_IN for updater in updaters):
            for updater in updaters:
                # A score prior embeds its conditions first, but lists that embedding after its network.
                embedding = updater.model.embedding if isinstance(updater.model, ScorePrior) else None
                passes = self._common.accumulation + updater.has_penalty
                updater.overlap(passes, embedding.parameters() if embedding else ())
        buffers = [x for updater in updaters for x in running_statistics(updater.model)]
        self.guard = Guard(self._common.max_skipped, buffers, self.runtime)
        self.state = {"guard": self.guard, **{k: part for updater in updaters for k, part in updater.state.items()}}

    def register_monitor(self, monitor: Monitor) -> None:
        """Set what evaluates the run. Lower is better for all of its scores."""
        self.monitor = monitor
        self.metric_modes = {f"eval/{name}": "min" for name in monitor.names}

    def add_vae_noise(self, vae: VAE) -> None:
        """Declare the noise that a VAE needs: one draw for each latent group, and thresholds if it binarises."""
        self.normal |= {f"group {j}": shape for j, shape in enumerate(vae.latent_shapes)}
        if vae.pixels.binarise:
            self.uniform["thresholds"] = vae.shape

    @abstractmethod
    def backward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """Accumulate the gradients of one chunk of examples and their noise, and return the values to log."""

    def before_update(self, step: int, skip: Tensor) -> dict[str, Any]:
        """Return further values to log. It is called once all of the step's gradients are known."""
        return {}

    def step(self, step: int) -> Mapping[str, Any]:
        batch = self.batches.at(step) | self._noise(step)
        self.guard.begin()
        starts = range(0, self.rank_batch_size, self.micro_batch_size)
        chunks = ({name: x[start : start + self.micro_batch_size] for name, x in batch.items()} for start in starts)
        if self.ranks.size == 1:  # Another order would round the sums differently, and so change existing runs.
            values = mean_of([self.backward(chunk, step) for chunk in chunks]) | self._penalise(step)
        else:  # The ranks exchange their gradients during the last backward pass, which should be a long one.
            penalties = self._penalise(step)
            values = mean_of([self.backward(chunk, step) for chunk in chunks]) | penalties
        norms = {f"{updater.name}/gradient_norm": updater.gather_gradients() for updater in self.updaters}
        skip, checked = self.guard.check(values | norms)
        logged = checked | self.before_update(step, skip)
        for updater, norm in zip(self.updaters, norms.values(), strict=True):
            logged[f"{updater.name}/lr"] = updater.update(step, norm, skip)
        return logged

    def _penalise(self, step: int) -> dict[str, Tensor]:
        return {name: value for updater in self.updaters for name, value in updater.penalise(step).items()}

    def _noise(self, step: int) -> dict[str, Tensor]:
        """Draw noise for the global batch, so that an example's does not depend on the number of ranks or chunks."""
        count, device = self._common.batch_size, self.runtime.device
        generator = torch.Generator(device).manual_seed(derive_seed(self._common.run.seed, "noise", step))
        mine = slice(self.ranks.rank * self.rank_batch_size, (self.ranks.rank + 1) * self.rank_batch_size)
        noise = {}
        for draw, shapes in ((torch.randn, self.normal), (torch.rand, self.uniform)):
            for name, shape in shapes.items():
                x = draw((count, *shape), generator=generator, device=device)
                if not shape:  # Diffusion times are stratified over the batch, which lowers the loss's variance.
                    x = (x + torch.arange(count, device=device)) / count
                noise[name] = x if self.ranks.size == 1 else x[mine].clone()
        return noise

    def kl_coefficient(self, config: KLConfig, step: int) -> float:
        steps = self._common.run.steps
        return kl_coeff(step, config.ramp * steps, config.constant * steps, config.min_coeff, config.max_coeff)

    def load_initial_weights(self, part: str, updater: Updater[Any]) -> None:
        """Load what fits of the network named `part` in `run.init_from`, if that key is set."""
        path = self._common.run.init_from
        if path is None:
            return
        stored = Stored(path)
        if part not in stored.info:
            raise UserError(f"run.init_from={path} holds no {part}")
        self.initialised_anew[part] = start_from(updater.model, stored.read(part), part, path)
        updater.restart_average()

    def evaluate(self, step: int) -> Mapping[str, Any]:
        if total := int(self.guard.total):
            log.warning("%d steps so far were skipped for a loss or a gradient that was not finite", total)
        return self.monitor.evaluate()


def vae_pass(vae: VAE, batch: Batch) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """Run the VAE on a batch. Return −log p(x | z) as [batch], and each latent group's log q and latents."""
    x = vae.pixels.prepare(batch["images"], batch.get("thresholds"))
    output, log_q, latents = vae(x, group_noise(vae, batch))
    return vae.reconstruction_nats(output, x), log_q, latents


def group_noise(vae: VAE, batch: Batch) -> list[Tensor]:
    """Return the batch's Gaussian noise for each of the VAE's latent groups."""
    return [batch[f"group {j}"] for j in range(len(vae.latent_shapes))]
