"""A network's optimizers, rate schedule and average."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from tokenizer_train.config import OptimizerConfig
from tokenizer_train.phases import as_count
from trainkeel.state import Part
from trainkeel.torch import EMA, Muon, average_gradients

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


class Updater(Generic[M]):
    """Turns a model's gradients into an update. The rate is a function of the update's number, so it is not state.

    Args:
        name: Of its parts in a checkpoint.
        total: The updates that the schedule is laid out for.
        decoder_lr: The peak rate of a tokenizer's decoder, if it is not the config's.
    """

    def __init__(
        self, name: str, model: M, config: OptimizerConfig, total: int, decoder_lr: float | None = None
    ) -> None:
        self.name, self.model, self.config, self.total = name, model, config, total
        self.parameters = [p for p in model.parameters() if p.requires_grad]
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
        self.optimizers: dict[str, torch.optim.Optimizer] = {"adamw": adamw}
        if groups["muon"]:
            self.optimizers["muon"] = Muon(groups["muon"].values(), 0.0)
        self.ema = EMA(model, config.ema_half_life) if config.ema_half_life else None

    @property
    def best(self) -> M:
        """The weights to evaluate."""
        return self.ema.average if self.ema else self.model

    @property
    def state(self) -> Mapping[str, Part]:
        optimizers = {f"{self.name}_{kind}": optimizer for kind, optimizer in self.optimizers.items()}
        return {self.name: self.model, **optimizers, **({f"{self.name}_ema": self.ema.average} if self.ema else {})}

    def restart_average(self) -> None:
        if self.ema:
            self.ema.average.load_state_dict(self.model.state_dict())

    def backward(self, loss: Tensor) -> None:
        """Gradients for this model alone: the others that the loss passes through stay frozen."""
        loss.backward(inputs=self.parameters)

    def update(self, count: int) -> dict[str, Tensor | float]:
        """Do update number `count`, from 1."""
        config, moved = self.config, [p for p in self.parameters if p.grad is not None]
        warmup, peak = as_count(config.warmup, self.total), as_count(config.peak, self.total)
        end = 1.0 if config.schedule == "constant" else config.end_lr / config.lr if config.lr else 0.0
        # The ramp counts this update and the decay does not, so that neither the first nor the last has a rate of 0.
        factor = rate_factor(count if count <= warmup else count - 1, warmup, peak, self.total, end)
        for group in (group for optimizer in self.optimizers.values() for group in optimizer.param_groups):
            group["lr"] = factor * (self.decoder_lr if group["decoder"] else config.lr)
        average_gradients(moved)
        norm = nn.utils.get_total_norm([p.grad for p in moved if p.grad is not None], foreach=not moved[0].is_mps)
        if config.clip:
            nn.utils.clip_grads_with_norm_(moved, config.clip, norm, foreach=not moved[0].is_mps)
        for optimizer in self.optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        if self.ema:
            self.ema.update(count)
        return {f"{self.name}/lr": config.lr * factor, f"{self.name}/gradient_norm": norm}
