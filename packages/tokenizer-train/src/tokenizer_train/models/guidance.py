"""Classifier-free guidance, and the settings of a sampling run."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from trainkeel.config import at_least, require, within
from trainkeel.errors import UserError

Schedule = Literal["constant", "linear", "cosine"]
SHORTHANDS: dict[
    str, tuple[tuple[str, ...], dict[str, Any]]
] = {  # The keys that a shorthand's numbers set, and those that it implies.
    "oc": (("guidance", "power"), {"schedule": "cosine"}),
    "sc": (("prologue_guidance", "guidance", "power"), {"schedule": "cosine"}),
    "nt": (("temperature",), {}),
    "nt2": (("prologue_temperature", "temperature"), {}),
}


@dataclass(frozen=True)
class Guidance:
    """Logits are s·conditional + (1−s)·null, where s goes from `start` to `scale` along the schedule."""

    scale: float
    schedule: Schedule = "constant"
    power: float = 1.0  # Of the cosine schedule: below 1 it rises early.
    start: float = 1.0

    def __post_init__(self) -> None:
        require(self.schedule in ("constant", "linear", "cosine"), "schedule", "expected constant, linear or cosine")
        require(self.power > 0, "power", f"must be above 0, got {self.power}")

    def scales(self, length: int) -> list[float]:
        """s at each step of a span."""
        return [self.start + (self.scale - self.start) * self._ramp(step / length) for step in range(length)]

    def _ramp(self, u: float) -> float:
        if self.schedule == "cosine":
            return (1 - math.cos(math.pi * u**self.power)) / 2
        return u if self.schedule == "linear" else 1.0


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    guidance: float = 1.0  # 1 is none.
    schedule: Schedule = "constant"
    power: float = at_least(1.0, 1e-6)
    start: float = 1.0
    prologue_guidance: float | None = None  # Gives the prologue a span of its own.
    prologue_schedule: Schedule = "constant"
    prologue_power: float = at_least(1.0, 1e-6)
    prologue_start: float = 0.0
    temperature: float = at_least(1.0, 0)
    prologue_temperature: float | None = at_least(None, 0)
    top_k: int = at_least(0, 0)  # 0 is all.
    top_p: float = within(1.0, 0, 1)
    unguided: str = "nt:1"  # The shorthand that `--setting unguided` stands for.
    cuda_graph: bool = False  # On CUDA, replay the one-token step as a graph. Not yet run on a GPU.

    def options(self) -> dict[str, Any]:
        """Keyword arguments for `Prior.sample`."""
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
        """Guidance and temperatures as a shorthand such as `sc:0.7:3.75:0.2` gives them; top-k and top-p stay."""
        if setting is None:
            return self
        kind, *numbers = (self.unguided if setting == "unguided" else setting).strip().lower().split(":")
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
