"""Learning-rate schedules.

Each is a function of the update's number, so a checkpoint needs no scheduler state. All lengths are in updates.
"""

import math


def linear_schedule(done: int, warmup: int, peak: int, total: int, end: float) -> float:
    """Return the factor on the learning rate after `done` updates.

    It rises from 0 to 1 over `warmup` updates, stays at 1 for `peak` more, falls linearly to `end` at `total`, and
    stays there.

    Example:
        >>> [linear_schedule(done, warmup=2, peak=1, total=5, end=0.0) for done in range(6)]
        [0.0, 0.5, 1.0, 1.0, 0.5, 0.0]
    """
    if done < warmup:
        return done / warmup
    if done < warmup + peak:
        return 1.0
    return end + (1 - end) * max(total - done, 0) / max(total - warmup - peak, 1)


def cosine_schedule(count: int, warmup: int, total: int, lr: float, end_lr: float) -> float:
    """Return the learning rate of update number `count`, which counts from 1.

    It rises linearly to `lr` over `warmup` updates, and then follows half a cosine towards `end_lr`.
    """
    if count <= warmup:
        return lr * count / warmup
    progress = (count - 1 - warmup) / (total - warmup)
    return end_lr + (lr - end_lr) * (1 + math.cos(math.pi * progress)) / 2


def cooldown_schedule(count: int, warmup: int, cooldown: int, total: int) -> float:
    """Return the factor on the learning rate for update number `count`, which counts from 1.

    It rises linearly over the first `warmup` updates and falls over the last `cooldown`, on a line that would reach
    zero one update after `total`. Where the two overlap, the smaller value holds.

    Example:
        >>> [cooldown_schedule(count, warmup=2, cooldown=3, total=6) for count in range(1, 7)]
        [0.5, 1.0, 1.0, 0.75, 0.5, 0.25]
    """
    rising = count / max(warmup, 1)
    falling = max(total + 1 - count, 1) / (cooldown + 1)
    return min(1.0, rising, falling)
