"""The optimizers of a network, and their rate."""

import io
from contextlib import redirect_stdout
from typing import TypeVar

import torch
from torch import Tensor, nn

from layered_flux.config import OptimizerConfig
from layered_flux.posters.networks import PosterNetworks
from trainkeel.config import as_count
from trainkeel.torch import Updater as BaseUpdater
from trainkeel.torch.optim import cooldown_schedule, make_optimizer, set_learning_rate

M = TypeVar("M", bound=nn.Module)


class Updater(BaseUpdater[M]):
    """Each parameter has one optimizer, and one clip covers all. The rate follows from the step."""

    def __init__(self, name: str, network: M, config: OptimizerConfig, total: int) -> None:
        super().__init__(name, network)
        self.config, self.total = config, total
        groups: dict[str, list[nn.Parameter]] = {}
        for key, parameter in network.named_parameters():
            if parameter.requires_grad:
                groups.setdefault(self._owner(key, parameter), []).append(parameter)
        self.optimizers = {owner: self._optimizer(owner, parameters) for owner, parameters in groups.items()}

    def _owner(self, key: str, parameter: Tensor) -> str:
        if self.config.name == "prodigy":  # It estimates one rate for all that it is given.
            return f"prodigy_{key.partition('.')[0]}"
        if isinstance(self.model, PosterNetworks):  # All but the thin first and last layers.
            matrix = parameter.ndim > 1 and min(parameter.shape[:2]) >= 16
        else:
            matrix = parameter.ndim == 2 and "transformer_blocks" in key and ".norm." not in key
        return self.config.name if matrix else "adamw"

    def _optimizer(self, owner: str, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        lr, betas, decay = self.config.lr, self.config.betas, self.config.weight_decay
        if self.config.name != "prodigy":
            return make_optimizer(owner, parameters, lr=lr, betas=betas, weight_decay=decay)
        from prodigyopt import Prodigy

        with redirect_stdout(io.StringIO()):  # It announces its kind of decay.
            prodigy: torch.optim.Optimizer = Prodigy(
                parameters, lr, betas, weight_decay=decay, use_bias_correction=True, safeguard_warmup=True
            )
        return prodigy

    def update(self, step: int) -> dict[str, Tensor | float]:
        warmup, cooldown = as_count(self.config.warmup, self.total), as_count(self.config.cooldown, self.total)
        rate = self.config.lr * cooldown_schedule(step, warmup, cooldown, self.total)
        set_learning_rate(self.optimizers.values(), rate)
        norm = self.gather_gradients()
        self.apply(step, norm, self.config.clip)
        found = {
            f"{name}/lr": rate * x.param_groups[0]["d"] for name, x in self.optimizers.items() if "d" in x.defaults
        }
        return {"gradient_norm": norm, **(found or {"lr": rate})}
