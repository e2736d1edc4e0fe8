"""The phases string: which losses each step has, and so which networks it moves."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from trainkeel.config import as_count
from trainkeel.errors import UserError, suggestion


class Target(NamedTuple):
    """The losses of one step. `DO_AE` says that one of the next four, which move the tokenizer, is on."""

    DO_AE: bool = False
    DO_L2: bool = False
    DO_L1: bool = False
    DO_LPIPS: bool = False
    DO_GAN_G: bool = False
    DO_GAN_D: bool = False
    DO_PRIOR_AR: bool = False
    DO_PRIOR_ENC: bool = False


class Phase(NamedTuple):
    """For `num_steps` steps, cycle through `targets`, each `internal_steps` times in a row."""

    num_steps: int
    targets: list[Target]
    internal_steps: list[int]


def parse_phases(phases_str: str) -> list[Phase]:
    """Read phases split by spaces, each `steps:target,target:repeats,repeats`; a target is flags joined by `-`."""
    if not phases_str.split():
        raise UserError("phases: expected at least one, such as 1000:DO_L2:1")
    return [_parse_phase(text) for text in phases_str.split()]


def _parse_phase(text: str) -> Phase:
    def count(word: str) -> int:
        if not (word.isascii() and word.isdecimal() and len(word) < 19 and int(word) > 0):
            raise UserError(f"phases: {word!r} in {text!r} is not a count of at least 1")
        return int(word)

    def target(word: str) -> Target:
        for flag in word.split("-"):
            if flag not in Target._fields:
                raise UserError(f"phases: unknown flag {flag!r}; {suggestion(flag.upper(), Target._fields)}")
        return Target(**dict.fromkeys(word.split("-"), True))

    parts = text.split(":")
    if len(parts) == 2 and parts[1].count(",") == 1:  # `500000:DO_PRIOR_AR,1`, as in the original's own configs.
        parts[1:] = parts[1].split(",")
    if len(parts) != 3:
        raise UserError(f"phases: expected steps:targets:repeats, such as 1000:DO_L2:1, got {text!r}")
    targets, repeats = [target(word) for word in parts[1].split(",")], [count(word) for word in parts[2].split(",")]
    if len(targets) != len(repeats):
        raise UserError(f"phases: {text!r} has {len(targets)} targets but {len(repeats)} repeat counts")
    return Phase(count(parts[0]), targets, repeats)


def _active(target: Target, gan: bool = True) -> Target:
    target = target._replace(DO_AE=target.DO_L1 or target.DO_L2 or target.DO_LPIPS or target.DO_GAN_G)
    return target if gan else target._replace(DO_GAN_G=False, DO_GAN_D=False)


def parse_training_config_from_phases(phases: Sequence[Phase]) -> tuple[bool, bool, bool, bool, bool]:
    """Whether any step trains the tokenizer, uses the prior, a perceptual loss, the GAN, and the prior's gradient."""
    used = Target(*map(any, zip(*(_active(target) for phase in phases for target in phase.targets), strict=True)))
    prior, gan = used.DO_PRIOR_AR or used.DO_PRIOR_ENC, used.DO_GAN_G or used.DO_GAN_D
    return used.DO_AE, prior, used.DO_LPIPS, gan, used.DO_PRIOR_ENC


def get_phase(
    global_step: int, phases: Sequence[Phase], phase_step_accum: Sequence[int], gan_start: int = 0
) -> tuple[int, int, Target, int]:
    """The phase's index, the target's index, the target and the position in the cycle, for a step counted from 0.

    Args:
        phase_step_accum: The running totals of the phases' steps.
    """
    index = bisect_right(phase_step_accum, global_step)
    if global_step < 0 or index >= len(phases):
        raise ValueError(f"step {global_step} is outside the phases, which end at {phase_step_accum[-1] - 1}")
    phase, start = phases[index], phase_step_accum[index - 1] if index else 0
    position = (global_step - start) % sum(phase.internal_steps)
    entry = bisect_right(list(accumulate(phase.internal_steps)), position)
    return index, entry, _active(phase.targets[entry], global_step >= gan_start), position


class Plan:
    """Phases stretched to `steps`. Batch numbers and update counts are derived from it.

    Steps count from 1, and the GAN flags are off in the first `gan_start` (below 1: that share of them).
    """

    def __init__(self, phases: Sequence[Phase], steps: int, gan_start: float = 0) -> None:
        total = sum(phase.num_steps for phase in phases)
        self.phases, self.steps, self.gan_start, self.done = phases, steps, as_count(gan_start, steps), 0
        self._asked = repr((list(phases), float(gan_start)))
        self.ends = [end * steps // total for end in accumulate(phase.num_steps for phase in phases)]

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.done, "ends": self.ends, "gan_start": self.gan_start, "of": self._asked}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """When a run is extended, the boundaries that it has passed stay, so that it returns to no earlier phase."""
        self.done = done = saved["done"]
        if saved["of"] == self._asked:
            passed = [end for end in saved["ends"][:-1] if end <= done]
            self.ends = passed + [max(end, done) for end in self.ends[len(passed) :]]
            self.gan_start = saved["gan_start"] if saved["gan_start"] < done else self.gan_start

    def at(self, step: int) -> tuple[int, Target]:
        """The step's target, after its index in the cycle: target 0 draws a batch, and the others reuse it."""
        _, entry, target, _ = get_phase(step - 1, self.phases, self.ends, self.gan_start)
        return entry, target

    def count(self, chosen: Callable[[int, Target], bool], step: int) -> int:
        """For how many of the steps 1..`step` `chosen(*at(step))` holds."""
        early = min(step, self.gan_start)
        return self._count(chosen, early, False) + self._count(chosen, step, True) - self._count(chosen, early, True)

    def _count(self, chosen: Callable[[int, Target], bool], step: int, gan: bool) -> int:
        total = 0
        for phase, start, end in zip(self.phases, [0, *self.ends], self.ends, strict=False):
            cycles, rest = divmod(max(min(step, end) - start, 0), sum(phase.internal_steps))
            for entry, (target, repeats) in enumerate(zip(phase.targets, phase.internal_steps, strict=True)):
                total += chosen(entry, _active(target, gan)) * (cycles * repeats + min(max(rest, 0), repeats))
                rest -= repeats
        return total
