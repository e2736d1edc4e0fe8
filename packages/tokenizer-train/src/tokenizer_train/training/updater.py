"""A network's optimizers, rate schedule and average."""

from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from tokenizer_train.config import OptimizerConfig
from trainkeel.config import as_count
from trainkeel.torch import Muon
from trainkeel.torch import Updater as BaseUpdater

M = TypeVar("M", bound=nn.Module)


def rate_factor(done: int, warmup: int, peak: int, total: int, end: float) -> float:
    """After `done` updates: a ramp to 1, flat for `peak` more, a line to `end` at `total`, then flat."""
    if done < warmup:
        return done / warmup
    if done < warmup + peak:
        return 1.0
    return end + (1 - end) * max(total - done, 0) / max(total - warmup - peak, 1)


def get_linear_schedule_with_warmup_peak(
    optimizer: torch.optim.Optimizer,
    num_warmup_steps: int,
    num_peak_steps: int,
    num_training_steps: int,
    last_epoch: int = -1,
    base_lr: float = 1e-4,
    end_lr: float = 0.0,
) -> LambdaLR:
    """`rate_factor` as a scheduler, ending at `end_lr / base_lr`."""
    lengths = {"warmup": num_warmup_steps, "peak": num_peak_steps, "total": num_training_steps}
    return LambdaLR(optimizer, partial(rate_factor, **lengths, end=end_lr / base_lr if base_lr else 0.0), last_epoch)


class Updater(BaseUpdater[M]):
    """Turns a model's gradients into an update. The rate is a function of the update's number, so it is not state.

    Args:
        name: Of its parts in a checkpoint.
        total: The updates that the schedule is laid out for.
        decoder_lr: The peak rate of a tokenizer's decoder, if it is not the config's.
    """

    def __init__(
        self, name: str, model: M, config: OptimizerConfig, total: int, decoder_lr: float | None = None
    ) -> None:
        super().__init__(name, model, config.ema_half_life)
        self.config, self.total = config, total
        self.decoder_lr = config.lr if decoder_lr is None else decoder_lr
        groups: dict[str, dict[tuple[bool, bool], dict[str, Any]]] = {"adamw": {}, "muon": {}}
        for key, p in model.named_parameters():
            if p.requires_grad:
                kind = config.name if p.ndim == 2 and (".attn1." in key or ".ffn." in key) else "adamw"
                decays = p.ndim > 1 and ".affine." not in key and (config.decay_embeddings or "emb" not in key)
                decoder = key.startswith("dec.")
                new = {"params": [], "weight_decay": config.weight_decay * decays, "decoder": decoder}
                groups[kind].setdefault((decays, decoder), new)["params"].append(p)
        fused = self.parameters[0].device.type in ("cpu", "cuda")
        adamw = torch.optim.AdamW(groups["adamw"].values(), 0.0, config.betas, fused=fused)
        self.optimizers["adamw"] = adamw
        if groups["muon"]:
            self.optimizers["muon"] = Muon(groups["muon"].values(), 0.0)

    def update(self, count: int) -> dict[str, Tensor | float]:
        """Do update number `count`, from 1."""
        config = self.config
        warmup, peak = as_count(config.warmup, self.total), as_count(config.peak, self.total)
        end = 1.0 if config.schedule == "constant" else config.end_lr / config.lr if config.lr else 0.0
        # The ramp counts this update and the decay does not, so that neither the first nor the last has a rate of 0.
        factor = rate_factor(count if count <= warmup else count - 1, warmup, peak, self.total, end)
        for group in (group for optimizer in self.optimizers.values() for group in optimizer.param_groups):
            group["lr"] = factor * (self.decoder_lr if group["decoder"] else config.lr)
        norm = self.gather_gradients()
        self.apply(count, norm, config.clip)
        return {f"{self.name}/lr": config.lr * factor, f"{self.name}/gradient_norm": norm}
