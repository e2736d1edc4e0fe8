"""Classifier-free guidance, and the other settings of sampling."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from trainkeel.config import at_least, require, within
from trainkeel.errors import UserError

Schedule = Literal["constant", "linear", "cosine"]
# For each kind of shorthand: the keys that its numbers set, in order, and the values that it implies.
SHORTHANDS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "oc": (("guidance", "power"), {"schedule": "cosine"}),
    "sc": (("prologue_guidance", "guidance", "power"), {"schedule": "cosine"}),
    "nt": (("temperature",), {}),
    "nt2": (("prologue_temperature", "temperature"), {}),
}


@dataclass(frozen=True)
class Guidance:
    """Classifier-free guidance over a span of tokens. The guided logits are s·conditional + (1−s)·unconditional.

    Args:
        scale: The value that s approaches at the end of the span. A scale of 1 is no guidance.
        schedule: How s goes from `start` to `scale`: "linear" or "cosine". With "constant", s is always `scale`.
        power: The exponent of the cosine schedule. Below 1, s rises early.
        start: The value of s at the first token.

    Raises:
        UserError: If the schedule is unknown, or `power` is not positive.

    Example:
        >>> Guidance(3.0, "linear").scales(4)
        [1.0, 1.5, 2.0, 2.5]
    """

    scale: float
    schedule: Schedule = "constant"
    power: float = 1.0
    start: float = 1.0

    def __post_init__(self) -> None:
        require(self.schedule in ("constant", "linear", "cosine"), "schedule", "expected constant, linear or cosine")
        require(self.power > 0, "power", f"must be above 0, got {self.power}")

    def scales(self, length: int) -> list[float]:
        """Compute the guidance scale s for each token of a span.

        Args:
            length: The number of tokens in the span.

        Returns:
            The scales, in order.
        """
        return [self.start + (self.scale - self.start) * self._ramp(step / length) for step in range(length)]

    def _ramp(self, progress: float) -> float:
        if self.schedule == "cosine":
            return (1 - math.cos(math.pi * progress**self.power)) / 2
        return progress if self.schedule == "linear" else 1.0


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """How a prior is sampled: the `sampling.` keys of both stages."""

    guidance: float = 1.0  # The scale of classifier-free guidance. 1 is no guidance.
    schedule: Schedule = "constant"  # How the scale goes from start to guidance over the tokens.
    power: float = at_least(1.0, 1e-6)  # The exponent of the cosine schedule. Below 1, the scale rises early.
    start: float = 1.0  # The scale at the first token of a linear or cosine schedule.
    # The prologue's own scale. If it is set, the four keys above apply only after the prologue.
    prologue_guidance: float | None = None
    prologue_schedule: Schedule = "constant"  # Like schedule, for the prologue.
    prologue_power: float = at_least(1.0, 1e-6)  # Like power, for the prologue.
    prologue_start: float = 0.0  # Like start, for the prologue.
    temperature: float = at_least(1.0, 0)  # The logits are divided by this. 0 takes the likeliest id.
    prologue_temperature: float | None = at_least(None, 0)  # The prologue's temperature. null means temperature.
    top_k: int = at_least(0, 0)  # Sample among this many of the likeliest ids. 0 means all.
    top_p: float = within(1.0, 0, 1)  # Sample among the fewest ids whose probability reaches this. 0 or 1 means all.
    unguided: str = "nt:1"  # The shorthand that `--setting unguided` stands for.
    cuda_graph: bool = False  # On CUDA, replay the one-token step as a graph. This has not been run on a GPU.

    def options(self) -> dict[str, Any]:
        """Convert these settings for `Prior.sample`.

        Returns:
            Its keyword arguments.
        """
        prologue = None
        if self.prologue_guidance is not None:
            prologue = Guidance(
                self.prologue_guidance, self.prologue_schedule, self.prologue_power, self.prologue_start
            )
        guidance = Guidance(self.guidance, self.schedule, self.power, self.start)
        names = "temperature", "prologue_temperature", "top_k", "top_p", "cuda_graph"
        same = {key: getattr(self, key) for key in names}
        return {"guidance": guidance, "prologue_guidance": prologue, **same}

    def with_setting(self, setting: str | None) -> "SamplingConfig":
        """Replace the guidance and the temperatures by those of a shorthand. Top-k and top-p stay as they are.

        Args:
            setting: A shorthand such as `sc:0.7:3.75:0.2`, or `unguided`. None changes nothing.

        Returns:
            The new settings.

        Raises:
            UserError: If the shorthand is malformed.
        """
        if setting is None:
            return self
        shorthand = self.unguided if setting == "unguided" else setting
        kind, *numbers = shorthand.strip().lower().split(":")
        try:
            keys, implied = SHORTHANDS[kind]
            values: dict[str, Any] = dict(zip(keys, map(float, numbers), strict=True))
        except (KeyError, ValueError):
            values = {}
        if not values or not all(map(math.isfinite, values.values())):
            forms = ", ".join(":".join([kind, *keys]) for kind, (keys, _) in SHORTHANDS.items())
            raise UserError(f"setting {setting!r}: expected unguided or one of {forms}")
        base = SamplingConfig(top_k=self.top_k, top_p=self.top_p, unguided=self.unguided, cuda_graph=self.cuda_graph)
        return dataclasses.replace(base, **values | implied)
