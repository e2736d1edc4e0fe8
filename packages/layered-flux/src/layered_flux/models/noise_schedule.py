"""The noise levels of sampling and training."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers.schedulers.scheduling_flow_match_euler_discrete import FlowMatchEulerDiscreteScheduler
from torch import Tensor

from trainkeel.errors import UserError

FLUX = {"use_dynamic_shifting": True}  # With diffusers' defaults for the other keys, this is FLUX.1-dev's schedule.
PIXELS = {"shift": 3.0}


class Schedule:
    """Evenly spaced noise levels from 1 to 0, shifted towards 1 as a diffusers flow-matching scheduler does."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._scheduler: Any = FlowMatchEulerDiscreteScheduler.from_config(dict(config))
        self._known: dict[tuple[int, int], list[float]] = {}

    def sigmas(self, tokens: int, steps: int) -> list[float]:
        """Return the `steps + 1` noise levels from 1 to 0 for a design with this many tokens."""
        if steps < 1:
            raise UserError(f"the number of steps must be at least 1, got {steps}")
        config = self._scheduler.config
        key = (tokens if config.use_dynamic_shifting else 0, steps)
        if key not in self._known:
            slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
            mu = config.base_shift + slope * (tokens - config.base_image_seq_len)
            self._scheduler.set_timesteps(sigmas=[1 - k / steps for k in range(steps)], mu=mu)
            self._known[key] = self._scheduler.sigmas.tolist()
        return self._known[key]


def get_timesteps(pipeline: Any, image_seq_len: int, num_inference_steps: int, device: torch.device | str) -> Tensor:
    """Return the timesteps of sampling, shifted for the sequence length as FLUX does.

    Args:
        pipeline: Any object whose `scheduler` is a diffusers flow-matching scheduler. The scheduler is not changed.
        image_seq_len: The number of image tokens.
        num_inference_steps: The number of sampling steps.
        device: The device of the result.

    Returns:
        1000·σ for each step, float32 [num_inference_steps].

    Raises:
        UserError: If there is less than one step.
    """
    sigmas = Schedule(pipeline.scheduler.config).sigmas(image_seq_len, num_inference_steps)
    return 1000 * torch.tensor(sigmas[:-1], dtype=torch.float32, device=device)
