"""The optimizers of a network and their learning rate schedule."""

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
    """Assigns each parameter to one optimizer, clips all gradients together, and sets the step's learning rate."""

    def __init__(self, name: str, network: M, config: OptimizerConfig, total: int) -> None:
        super().__init__(name, network)
        self.config, self.total = config, total
        groups: dict[str, list[nn.Parameter]] = {}
        for key, parameter in network.named_parameters():
            if parameter.requires_grad:
                groups.setdefault(self._owner(key, parameter), []).append(parameter)
        self.optimizers = {owner: self._optimizer(owner, parameters) for owner, parameters in groups.items()}

    def _owner(self, key: str, parameter: Tensor) -> str:
        """Return the name of the optimizer that trains this parameter."""
        # Prodigy estimates one learning rate, so each network gets its own optimizer.
        if self.config.name == "prodigy":
            return f"prodigy_{key.partition('.')[0]}"
        if isinstance(self.model, PosterNetworks):  # Muon takes all but the thin first and last layers.
            matrix = parameter.ndim > 1 and min(parameter.shape[:2]) >= 16
        else:
            matrix = parameter.ndim == 2 and "transformer_blocks" in key and ".norm." not in key
        return self.config.name if matrix else "adamw"

    def _optimizer(self, owner: str, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        lr, betas, decay = self.config.lr, self.config.betas, self.config.weight_decay
        if self.config.name != "prodigy":
            return make_optimizer(owner, parameters, lr=lr, betas=betas, weight_decay=decay)
        from prodigyopt import Prodigy

        with redirect_stdout(io.StringIO()):  # Prodigy prints which kind of weight decay it uses.
            prodigy: torch.optim.Optimizer = Prodigy(
                parameters, lr, betas, weight_decay=decay, use_bias_correction=True, safeguard_warmup=True
            )
        return prodigy

    def update(self, step: int) -> dict[str, Tensor | float]:
        """Apply the accumulated gradients, and return the gradient norm and the learning rates to log."""
        warmup, cooldown = as_count(self.config.warmup, self.total), as_count(self.config.cooldown, self.total)
        lr = self.config.lr * cooldown_schedule(step, warmup, cooldown, self.total)
        set_learning_rate(self.optimizers.values(), lr)
        norm = self.gather_gradients()
        self.apply(step, norm, self.config.clip)
        if self.config.name != "prodigy":
            return {"gradient_norm": norm, "lr": lr}
        # Prodigy's effective learning rate is the scheduled one times its estimate `d`.
        effective = {f"{name}/lr": lr * x.param_groups[0]["d"] for name, x in self.optimizers.items()}
        return {"gradient_norm": norm, **effective}
