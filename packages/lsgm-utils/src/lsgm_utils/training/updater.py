"""Which optimizer trains which weights, with which learning rate and which regularisers."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from lsgm_utils.config import OptimizerConfig
from lsgm_utils.training.penalties import SpectralPenalty, gain_penalty, norm_gains
from trainkeel.checkpoints import Part
from trainkeel.config import as_count
from trainkeel.errors import UserError
from trainkeel.torch import Updater as BaseUpdater
from trainkeel.torch.optim import cosine_schedule, make_optimizer, set_learning_rate

M = TypeVar("M", bound=nn.Module)
MUON_SIDE = 8  # A narrower matrix has too few singular values for Muon to help, and is left to Adam.


def learning_rate(config: OptimizerConfig, count: int, total: int) -> float:
    """Return the learning rate of update number `count`, from 1, in a run of `total` updates."""
    end_lr = config.lr if config.schedule == "constant" else config.end_lr
    return cosine_schedule(count, as_count(config.warmup, total), total, config.lr, end_lr)


class Updater(BaseUpdater[M]):
    """One network's optimizers and regularisers.

    Args:
        name: The network's name in a checkpoint.
        model: The network.
        config: Its optimizer keys.
        key: The name of `config` in messages, such as "vae_optimizer".
        total: The number of updates that the schedule spans.
    """

    def __init__(self, name: str, model: M, config: OptimizerConfig, key: str, total: int) -> None:
        super().__init__(name, model, config.ema_half_life)
        self.config, self.total = config, total
        if not self.parameters:
            raise UserError(f"the {name} has no parameter to train")
        layers = (x for x in model.modules() if config.name == "muon" and isinstance(x, nn.Linear | nn.Conv2d))
        for_muon = {x.weight for x in layers if min(len(x.weight), x.weight[0].numel()) >= MUON_SIDE}
        groups = {
            "muon": [p for p in self.parameters if p in for_muon],
            "adam" if config.name == "muon" else config.name: [p for p in self.parameters if p not in for_muon],
        }
        self.optimizers = {
            kind: make_optimizer(kind, group, betas=config.betas, eps=config.eps, weight_decay=config.weight_decay)
            for kind, group in groups.items()
            if group
        }
        self.spectral = SpectralPenalty(model) if config.spectral_penalty else None
        self.gains = norm_gains(model) if config.gain_penalty else []
        if self.spectral and not self.spectral.by_shape:
            raise UserError(f"{key}.spectral_penalty: the {name} has no convolution; set it to 0")
        if config.gain_penalty and not self.gains:
            raise UserError(f"{key}.gain_penalty: the {name} has no norm layer; set it to 0")

    @property
    def state(self) -> Mapping[str, Part]:
        return {**super().state, **({f"{self.name}_spectral": self.spectral} if self.spectral else {})}

    @property
    def has_penalty(self) -> bool:
        """Whether `penalise` makes a backward pass."""
        return bool(self.spectral or self.gains)

    def penalise(self, count: int) -> dict[str, Tensor]:
        """Accumulate the regularisers' gradients for update number `count`, and return their values."""
        values = {}
        if self.spectral:
            values[f"loss/{self.name}_spectral"] = self.config.spectral_penalty * self.spectral(first=count == 1)
        if self.gains:
            values[f"loss/{self.name}_gains"] = self.config.gain_penalty * gain_penalty(self.gains)
        if values:
            self.backward(torch.stack(list(values.values())).sum())
        return values

    def update(self, count: int, norm: Tensor, skip: Tensor) -> float:
        """Apply update number `count`, from 1, and return its learning rate. If `skip`, the gradients count as zero."""
        lr = learning_rate(self.config, count, self.total)
        set_learning_rate(self.optimizers.values(), lr)
        for p in self.parameters:
            if p.grad is not None:
                p.grad.masked_fill_(skip, 0)
        self.apply(count, norm.masked_fill(skip, 0), self.config.clip)
        return lr
