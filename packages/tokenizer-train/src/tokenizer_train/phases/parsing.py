"""Parsing the `phases` string, which says which losses each step has."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from trainkeel.errors import UserError, suggestion


class Target(NamedTuple):
    """The losses of one step.

    Args:
        DO_AE: Whether any of the next four losses, which train the autoencoder, is on. `get_phase` sets it.
        DO_L2: The squared error of the pixels.
        DO_L1: The absolute error of the pixels.
        DO_LPIPS: The perceptual loss.
        DO_GAN_G: The generator's adversarial loss.
        DO_GAN_D: The discriminator's loss.
        DO_PRIOR_AR: The companion prior's next-token loss, which trains the prior.
        DO_PRIOR_ENC: The same loss, used to train the tokenizer's prologue.
    """

    DO_AE: bool = False
    DO_L2: bool = False
    DO_L1: bool = False
    DO_LPIPS: bool = False
    DO_GAN_G: bool = False
    DO_GAN_D: bool = False
    DO_PRIOR_AR: bool = False
    DO_PRIOR_ENC: bool = False


class Phase(NamedTuple):
    """A stretch of training that cycles through some targets.

    Args:
        num_steps: The length of the phase.
        targets: The targets of one cycle, in order.
        internal_steps: For each target, the number of consecutive steps that it gets in a cycle.
    """

    num_steps: int
    targets: list[Target]
    internal_steps: list[int]


def parse_phases(phases_str: str) -> list[Phase]:
    """Parse a `phases` string.

    Args:
        phases_str: Phases separated by spaces. Each is `steps:target,target:repeats,repeats`, and a target is flags
            joined by `-`.

    Returns:
        The phases, in order.

    Raises:
        UserError: If the string is empty or malformed, or names an unknown flag.

    Example:
        >>> (phase,) = parse_phases("1000:DO_L1-DO_GAN_G,DO_GAN_D:1,2")
        >>> phase.num_steps, phase.targets[1].DO_GAN_D, phase.internal_steps
        (1000, True, [1, 2])
    """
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
    if len(parts) == 2 and parts[1].count(",") == 1:  # The original project also writes `500000:DO_PRIOR_AR,1`.
        parts[1:] = parts[1].split(",")
    if len(parts) != 3:
        raise UserError(f"phases: expected steps:targets:repeats, such as 1000:DO_L2:1, got {text!r}")
    targets = [target(word) for word in parts[1].split(",")]
    repeats = [count(word) for word in parts[2].split(",")]
    if len(targets) != len(repeats):
        raise UserError(f"phases: {text!r} has {len(targets)} targets but {len(repeats)} repeat counts")
    return Phase(count(parts[0]), targets, repeats)


def effective_target(target: Target, gan: bool = True) -> Target:
    """Return the target with `DO_AE` filled in and, unless `gan` is true, with both GAN flags turned off."""
    target = target._replace(DO_AE=target.DO_L1 or target.DO_L2 or target.DO_LPIPS or target.DO_GAN_G)
    return target if gan else target._replace(DO_GAN_G=False, DO_GAN_D=False)


def parse_training_config_from_phases(phases: Sequence[Phase]) -> tuple[bool, bool, bool, bool, bool]:
    """Say which networks and losses the phases need.

    Args:
        phases: What `parse_phases` has returned.

    Returns:
        Five flags, which say whether any step trains the autoencoder, uses the prior, uses a perceptual loss, uses the
        GAN, and sends the prior's gradient into the tokenizer.
    """
    targets = [effective_target(target) for phase in phases for target in phase.targets]
    used = Target(*map(any, zip(*targets, strict=True)))  # A flag is on if it is on in any target.
    prior = used.DO_PRIOR_AR or used.DO_PRIOR_ENC
    gan = used.DO_GAN_G or used.DO_GAN_D
    return used.DO_AE, prior, used.DO_LPIPS, gan, used.DO_PRIOR_ENC


def get_phase(
    global_step: int, phases: Sequence[Phase], phase_step_accum: Sequence[int], gan_start: int = 0
) -> tuple[int, int, Target, int]:
    """Find the losses of a step.

    Args:
        global_step: The step, counted from 0.
        phases: What `parse_phases` has returned.
        phase_step_accum: The running totals of the phases' lengths.
        gan_start: The first step at which the GAN flags take effect.

    Returns:
        The index of the phase, the index of the target in its cycle, the target, and the step's position in the cycle.

    Raises:
        ValueError: If the step is negative or lies after the last phase.
    """
    index = bisect_right(phase_step_accum, global_step)
    if global_step < 0 or index >= len(phases):
        raise ValueError(f"step {global_step} is outside the phases, which end at {phase_step_accum[-1] - 1}")
    phase = phases[index]
    start = phase_step_accum[index - 1] if index else 0
    position = (global_step - start) % sum(phase.internal_steps)
    entry = bisect_right(list(accumulate(phase.internal_steps)), position)
    return index, entry, effective_target(phase.targets[entry], global_step >= gan_start), position
