"""Which optimizer trains which weights, and with which learning rate."""

from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from tokenizer_train.config import OptimizerConfig
from trainkeel.config import as_count
from trainkeel.torch import Updater as BaseUpdater
from trainkeel.torch.optim import linear_schedule, make_optimizer

M = TypeVar("M", bound=nn.Module)


def get_linear_schedule_with_warmup_peak(
    optimizer: torch.optim.Optimizer,
    num_warmup_steps: int,
    num_peak_steps: int,
    num_training_steps: int,
    last_epoch: int = -1,
    base_lr: float = 1e-4,
    end_lr: float = 0.0,
) -> LambdaLR:
    """Make a scheduler with a linear warm-up, a plateau and a linear decay.

    Args:
        optimizer: The optimizer. Its learning rates are those of the plateau.
        num_warmup_steps: The number of steps over which the learning rate rises from 0.
        num_peak_steps: The number of steps on the plateau.
        num_training_steps: The step at which the decay ends. The learning rate is constant after it.
        last_epoch: The index of the last step when resuming, as for torch's schedulers.
        base_lr: The learning rate of the plateau. Only the ratio `end_lr / base_lr` is used.
        end_lr: The final learning rate.

    Returns:
        A scheduler, to be stepped once after each optimizer step.

    Example:
        >>> optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
        >>> scheduler = get_linear_schedule_with_warmup_peak(optimizer, 4, 2, 10)
        >>> optimizer.step()
        >>> scheduler.step()
        >>> scheduler.get_last_lr()
        [0.25]
    """
    lengths = {"warmup": num_warmup_steps, "peak": num_peak_steps, "total": num_training_steps}
    return LambdaLR(
        optimizer, partial(linear_schedule, **lengths, end=end_lr / base_lr if base_lr else 0.0), last_epoch
    )


def modulation_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the weights of all gains and gates, which a transformer computes before its first block."""
    layers = {"adaln_1", "adaln_mlp", "gate1", "gate_mlp", "out_norm"}
    return [p for key, p in model.named_parameters() if layers.intersection(key.split("."))]


class Updater(BaseUpdater[M]):
    """One network's optimizers. The learning rate follows from the update's number, so it is not stored.

    Args:
        name: The network's name in a checkpoint.
        model: The network.
        config: Its optimizer keys.
        total: The number of updates that the schedule spans.
        decoder_lr: The peak learning rate of a tokenizer's decoder, if it differs from `config.lr`.
    """

    def __init__(
        self, name: str, model: M, config: OptimizerConfig, total: int, decoder_lr: float | None = None
    ) -> None:
        super().__init__(name, model, config.ema_half_life)
        self.config, self.total = config, total
        self.decoder_lr = config.lr if decoder_lr is None else decoder_lr
        # For each optimizer, there is a group for each pair of (has weight decay, belongs to the decoder).
        groups: dict[str, dict[tuple[bool, bool], dict[str, Any]]] = {"adamw": {}, "muon": {}}
        for key, p in model.named_parameters():
            if not p.requires_grad:
                continue
            is_block_matrix = p.ndim > 1 and any(part in key for part in (".attn1.", ".ffn.", ".convolutions."))
            kind = config.name if is_block_matrix else "adamw"
            decays = p.ndim > 1 and ".affine." not in key and (config.decay_embeddings or "emb" not in key)
            in_decoder = key.startswith("dec.")
            new_group = {"params": [], "weight_decay": config.weight_decay * decays, "decoder": in_decoder}
            groups.setdefault(kind, {}).setdefault((decays, in_decoder), new_group)["params"].append(p)
        self.optimizers = {
            kind: make_optimizer(kind, list(own.values()), betas=config.betas) for kind, own in groups.items() if own
        }

    def update(self, count: int) -> dict[str, Tensor | float]:
        """Apply update number `count`, from 1, and return its learning rate and gradient norm for the log."""
        config = self.config
        factor = self._learning_rate_factor(count)
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = factor * (self.decoder_lr if group["decoder"] else config.lr)
        norm = self.gather_gradients()
        self.apply(count, norm, config.clip)
        return {f"{self.name}/lr": config.lr * factor, f"{self.name}/gradient_norm": norm}

    def _learning_rate_factor(self, count: int) -> float:
        config = self.config
        warmup, peak = as_count(config.warmup, self.total), as_count(config.peak, self.total)
        end = config.end_lr / config.lr if config.lr else 0.0
        # The warm-up counts this update and the decay does not, so neither the first nor the last has a factor of 0.
        done = count if count <= warmup else count - 1
        return linear_schedule(done, warmup, peak, self.total, 1.0 if config.schedule == "constant" else end)
