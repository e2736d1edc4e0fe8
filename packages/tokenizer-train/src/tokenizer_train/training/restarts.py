"""Codebook restarts, which bring unused codes back into use."""

import torch
from torch import Tensor

from tokenizer_train.config import RestartConfig
from tokenizer_train.models.other_quantizers import ResidualQuantizer
from tokenizer_train.models.quantizer import Quantized, Quantizer
from trainkeel.torch import Runtime


class CodeRestarts:
    """Counts how often each code is chosen, and periodically moves the unused ones onto encoder outputs.

    Args:
        name: The codebook's name in the log.
        quantizer: The quantizer whose codebook is changed.
        config: The `restart.` keys.
        total: The number of tokenizer updates in the run.
        runtime: The ranks, which pool their counts and take rank 0's new codes.
    """

    def __init__(
        self, name: str, quantizer: Quantizer | ResidualQuantizer, config: RestartConfig, total: int, runtime: Runtime
    ) -> None:
        self.name = name
        self.codes, self.config, self.total, self.runtime = quantizer.embedding.weight, config, total, runtime
        self.counts = torch.zeros(len(self.codes), dtype=torch.long, device=self.codes.device)
        self._step_counts = torch.zeros_like(self.counts)
        # What each codebook was given in the last chunk, [codebooks, n, z], if this step trained the codes.
        self._latents: Tensor | None = None

    def observe(self, quantized: Quantized) -> None:
        """Count the codes that one chunk has chosen."""
        if self.config.every:
            given = quantized.latents.detach()[None] if quantized.residuals is None else quantized.residuals
            starts = torch.arange(0, len(self.codes), len(self.codes) // len(given), device=given.device)
            ids = (quantized.ids.reshape(-1, len(given)) + starts).flatten()
            self._step_counts.index_add_(0, ids, torch.ones_like(ids))  # bincount would wait for the device.
            self._latents = given.flatten(1, 2)

    @torch.no_grad()
    def after_update(self, count: int) -> dict[str, Tensor]:
        """Restart the unused codes if update number `count` is due for it, and return the values to log."""
        latents, self._latents = self._latents, None
        if latents is None:
            return {}
        self.counts += self.runtime.sum(self._step_counts)
        self._step_counts.zero_()
        if count % self.config.every or count > self.config.until * self.total:
            return {}
        dead = self.counts == 0
        picks = torch.randint(latents.shape[1], (len(dead),), device=dead.device)
        codebooks = torch.arange(len(dead), device=dead.device) * len(latents) // len(dead)
        # Equal patches give equal latents, and only one of several equal codes is ever chosen. Noise separates them.
        fresh = self.runtime.broadcast(latents[codebooks, picks] + 0.01 * torch.randn_like(self.codes))
        self.codes.copy_(torch.where(dead[:, None], fresh, self.codes))
        self.counts.zero_()
        return {f"tokenizer/restarted_{self.name}": dead.sum()}

    def state_dict(self) -> dict[str, Tensor]:
        return {"counts": self.counts}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.counts.copy_(state["counts"])
