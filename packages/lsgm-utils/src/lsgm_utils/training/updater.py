"""A network's optimizers, rate schedule and regularisers."""

import math
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from lsgm_utils.config import OptimizerConfig
from lsgm_utils.training.penalties import SpectralPenalty, gain_penalty, norm_gains
from trainkeel.checkpoints import Part
from trainkeel.config import as_count
from trainkeel.errors import UserError
from trainkeel.torch import Muon
from trainkeel.torch import Updater as BaseUpdater

M = TypeVar("M", bound=nn.Module)
MUON_SIDE = 8  # A narrower matrix has too few singular values to level.


def learning_rate(config: OptimizerConfig, count: int, total: int) -> float:
    """Of update number `count`, from 1, of `total`: a linear warm-up, then a cosine or a constant."""
    if count <= (warmup := as_count(config.warmup, total)):
        return config.lr * count / warmup
    if config.schedule == "constant":
        return config.lr
    done = (count - 1 - warmup) / (total - warmup)
    return config.end_lr + (config.lr - config.end_lr) * (1 + math.cos(math.pi * done)) / 2


class Updater(BaseUpdater[M]):
    """`key` names `config` in messages, and the schedule is laid out for `total` updates."""

    def __init__(self, name: str, model: M, config: OptimizerConfig, key: str, total: int) -> None:
        super().__init__(name, model, config.ema_half_life)
        self.config, self.total = config, total
        if not self.parameters:
            raise UserError(f"the {name} has no parameter to train")
        layers = (x for x in model.modules() if config.name == "muon" and isinstance(x, nn.Linear | nn.Conv2d))
        wide = {x.weight for x in layers if min(len(x.weight), x.weight[0].numel()) >= MUON_SIDE}
        if matrices := [p for p in self.parameters if p in wide]:
            self.optimizers["muon"] = Muon(matrices, 0.0, config.weight_decay)
        if rest := [p for p in self.parameters if p not in wide]:
            settings = rest, 0.0, config.betas, config.eps, config.weight_decay
            if config.name == "adamax":
                self.optimizers["adamax"] = torch.optim.Adamax(*settings, foreach=not rest[0].is_mps)
            else:
                self.optimizers["adam"] = torch.optim.Adam(*settings, fused=rest[0].device.type in ("cpu", "cuda"))
        self.spectral = SpectralPenalty(model) if config.spectral_penalty else None
        self.gains = norm_gains(model) if config.gain_penalty else []
        if self.spectral and not self.spectral.by_shape:
            raise UserError(f"{key}.spectral_penalty: the {name} has no convolution; set it to 0")
        if config.gain_penalty and not self.gains:
            raise UserError(f"{key}.gain_penalty: the {name} has no norm layer; set it to 0")

    @property
    def state(self) -> Mapping[str, Part]:
        return {**super().state, **({f"{self.name}_spectral": self.spectral} if self.spectral else {})}

    def penalise(self, count: int) -> dict[str, Tensor]:
        """Add the regularisers' gradients, once for an update, and return their values."""
        values = {}
        if self.spectral:
            values[f"loss/{self.name}_spectral"] = self.config.spectral_penalty * self.spectral(first=count == 1)
        if self.gains:
            values[f"loss/{self.name}_gains"] = self.config.gain_penalty * gain_penalty(self.gains)
        if values:
            self.backward(torch.stack(list(values.values())).sum())
        return values

    def update(self, count: int, norm: Tensor, skip: Tensor) -> float:
        """Do update number `count`, from 1, and return its rate. With `skip` the gradient counts as zero."""
        rate = learning_rate(self.config, count, self.total)
        for group in (group for optimizer in self.optimizers.values() for group in optimizer.param_groups):
            group["lr"] = rate
        for gradient in (p.grad for p in self.parameters if p.grad is not None):
            gradient.masked_fill_(skip, 0)
        self.apply(count, norm.masked_fill(skip, 0), self.config.clip)
        return rate
