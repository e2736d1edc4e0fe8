"""The noise levels of sampling and training."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers.schedulers.scheduling_flow_match_euler_discrete import FlowMatchEulerDiscreteScheduler
from torch import Tensor

from trainkeel.errors import UserError

FLUX = {"use_dynamic_shifting": True}  # With diffusers' defaults for the rest, this is FLUX.1-dev's.
PIXELS = {"shift": 3.0}


class Schedule:
    """Even steps from 1 to 0, shifted towards 1 as the config of a diffusers flow-matching scheduler says."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._scheduler: Any = FlowMatchEulerDiscreteScheduler.from_config(dict(config))
        self._known: dict[tuple[int, int], list[float]] = {}

    def sigmas(self, tokens: int, steps: int) -> list[float]:
        """σ_0 = 1, ..., σ_steps = 0, for a design of so many tokens."""
        if steps < 1:
            raise UserError(f"the number of steps must be at least 1, got {steps}")
        config = self._scheduler.config
        key = tokens if config.use_dynamic_shifting else 0, steps
        if key not in self._known:
            slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
            mu = config.base_shift + slope * (tokens - config.base_image_seq_len)
            self._scheduler.set_timesteps(sigmas=[1 - k / steps for k in range(steps)], mu=mu)
            self._known[key] = self._scheduler.sigmas.tolist()
        return self._known[key]


def get_timesteps(pipeline: Any, image_seq_len: int, num_inference_steps: int, device: torch.device | str) -> Tensor:
    """float32 1000·σ of each sampling step. `pipeline.scheduler` is left as it is."""
    sigmas = Schedule(pipeline.scheduler.config).sigmas(image_seq_len, num_inference_steps)
    return 1000 * torch.tensor(sigmas[:-1], dtype=torch.float32, device=device)
