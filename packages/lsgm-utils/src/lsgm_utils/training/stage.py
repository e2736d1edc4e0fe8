"""What the trainers of both stages share: the order of a step, and its noise."""

import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lsgm_utils.config import KLConfig, StageConfig
from lsgm_utils.models.normalisation import running_statistics
from lsgm_utils.models.vae import VAE, Shape
from lsgm_utils.stored import Stored
from lsgm_utils.training.balancing import kl_coeff
from lsgm_utils.training.guard import Guard
from lsgm_utils.training.updater import Updater
from trainkeel.errors import UserError
from trainkeel.seeding import derive_seed
from trainkeel.torch import Batches, Runtime, load_matching, mean_of
from trainkeel.training import Trainer

log = logging.getLogger(__name__)
Batch = Mapping[str, Tensor]
M = TypeVar("M", bound=nn.Module)


class Stage(Trainer):
    """A subclass fills `normal` and `uniform` with the shapes of an example's noise, and calls `manage`."""

    batches: Batches | None = None

    def __init__(self, config: StageConfig, runtime: Runtime) -> None:
        self.ranks = self.runtime = runtime
        self.share = runtime.share(config.batch_size, parts=config.accumulation)
        self.normal: dict[str, Shape] = {}
        self.uniform: dict[str, Shape] = {}
        self.initialised_anew: dict[str, list[str]] = {}
        self._common = config

    def results(self, folder: Path | None) -> Mapping[str, Any]:
        return {"initialised_anew": self.initialised_anew} if self.initialised_anew else {}

    def placed(self, network: M) -> M:
        """On the device, with rank 0's values: a caller's own network may have been drawn anew on each rank."""
        for tensor in network.to(self.runtime.device).state_dict().values():
            self.runtime.broadcast(tensor)
        return network

    def manage(self, updaters: Sequence[Updater[Any]]) -> None:
        self.updaters = updaters
        buffers = [x for updater in updaters for x in running_statistics(updater.model)]
        self.guard = Guard(self._common.max_skipped, buffers, self.runtime)
        self.state = {"guard": self.guard, **{k: part for updater in updaters for k, part in updater.state.items()}}

    def draw_for(self, vae: VAE) -> None:
        self.normal |= {f"group {j}": shape for j, shape in enumerate(vae.latent_shapes)}
        self.uniform |= {"thresholds": vae.shape} if vae.pixels.binarise else {}

    def load(self, dataset: Any, workers: int) -> None:
        seed, device = self._common.run.seed, self.runtime.device
        self.batches = Batches(
            dataset, self._common.batch_size, seed=seed, workers=workers, device=device, ranks=self.ranks
        )

    @abstractmethod
    def backward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """Add the gradients of one accumulation chunk, which holds examples and their noise; return its values."""

    def before_update(self, step: int, skip: Tensor) -> dict[str, Any]:
        """More values to log, once all of the step's gradients are known."""
        return {}

    def step(self, step: int) -> Mapping[str, Any]:
        assert self.batches is not None
        batch, size = self.batches.at(step) | self._noise(step), self.share // self._common.accumulation
        self.guard.begin()
        chunks = ({name: x[start : start + size] for name, x in batch.items()} for start in range(0, self.share, size))
        values = mean_of([self.backward(chunk, step) for chunk in chunks])
        for updater in self.updaters:
            values |= updater.penalise(step)
        norms = {f"{updater.name}/gradient_norm": updater.gather_gradients() for updater in self.updaters}
        skip, shown = self.guard.judge(values | norms)
        logged = shown | self.before_update(step, skip)
        for updater, norm in zip(self.updaters, norms.values(), strict=True):
            logged[f"{updater.name}/lr"] = updater.update(step, norm, skip)
        return logged

    def _noise(self, step: int) -> dict[str, Tensor]:
        """Drawn for the global batch, so an example's noise does not depend on the number of ranks or chunks."""
        count, device = self._common.batch_size, self.runtime.device
        generator = torch.Generator(device).manual_seed(derive_seed(self._common.run.seed, "noise", step))
        mine, noise = slice(self.ranks.rank * self.share, (self.ranks.rank + 1) * self.share), {}
        for draw, shapes in ((torch.randn, self.normal), (torch.rand, self.uniform)):
            for name, shape in shapes.items():
                x = draw((count, *shape), generator=generator, device=device)
                if not shape:  # Diffusion times: one in each of `count` equal strata lowers the loss's variance.
                    x = (x + torch.arange(count, device=device)) / count
                noise[name] = x if self.ranks.size == 1 else x[mine].clone()
        return noise

    def kl_coefficient(self, config: KLConfig, step: int) -> float:
        steps = self._common.run.steps
        return kl_coeff(step, config.ramp * steps, config.constant * steps, config.min_coeff, config.max_coeff)

    def start_from(self, part: str, updater: Updater[Any]) -> None:
        """Load what fits of `run.init_from`'s network."""
        if (path := self._common.run.init_from) is None:
            return
        if part not in (stored := Stored(path)).info:
            raise UserError(f"run.init_from={path} holds no {part}")
        model: nn.Module = updater.model
        anew, unused = load_matching(model, stored.read(part))
        sizes = {name: x.numel() for name, x in model.state_dict().items()}
        if sum(sizes[name] for name in anew) > 0.75 * sum(sizes.values()):
            advice = "use the preset or the model keys that it was trained with"
            raise UserError(f"run.init_from={path}: its {part} has other sizes, such as at {anew[0]}; {advice}")
        log.info("%s starts from %s; initialised anew: %s", part, path, ", ".join(anew) or "nothing")
        if unused:
            log.warning("not used from the %s of %s: %s", part, path, ", ".join(unused))
        self.initialised_anew[part] = anew
        updater.restart_average()

    def warn_of_skips(self) -> None:
        if total := int(self.guard.total):
            log.warning("%d steps so far were skipped for a loss or a gradient that was not finite", total)

    def close(self) -> None:
        if self.batches:
            self.batches.close()


def vae_pass(vae: VAE, batch: Batch) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """−log p(x | z) [B], and each group's log q and latents."""
    x = vae.pixels.prepare(batch["images"], batch.get("thresholds"))
    output, log_q, latents = vae(x, group_noise(vae, batch))
    return vae.reconstruction_nats(output, x), log_q, latents


def group_noise(vae: VAE, batch: Batch) -> list[Tensor]:
    return [batch[f"group {j}"] for j in range(len(vae.latent_shapes))]
