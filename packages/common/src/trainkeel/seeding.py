"""Derives all randomness from the seed and the step, so that a checkpoint needs no generator or loader state."""

import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def derive_seed(*parts: int | str) -> int:
    """Derive an independent seed from a sequence of numbers and words.

    Args:
        parts: What the seed should depend on, such as `seed, "dropout", step`.

    Returns:
        A 63-bit seed that is the same on every machine.

    Example:
        >>> derive_seed(0, "dropout", 1) == derive_seed(0, "dropout", 2)
        False
    """
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_globals(*parts: int | str) -> None:
    """Seed the global generators of Python, numpy and, if it has been imported, torch.

    Args:
        parts: What the seed should depend on, as for `derive_seed`.
    """
    seed = derive_seed(*parts)
    seed_cpu(seed)
    # Without an accelerator, `manual_seed` would only queue a slow call for each kind of absent device.
    torch = sys.modules.get("torch")
    if torch is not None and torch.accelerator.is_available():
        torch.manual_seed(seed)


def seed_cpu(seed: int) -> None:
    """Seed the global CPU generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if (torch := sys.modules.get("torch")) is not None:
        torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global CPU generators inside a block, such as a user's augmentation, and restore them afterwards."""
    torch: Any = sys.modules.get("torch")
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state() if torch else None
    seed_cpu(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)


def batch_at(step: int, batch_size: int, count: int, seed: int) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    """Return the examples of a training step, taken from an endless sequence of shuffled epochs.

    Args:
        step: The step, counted from 1.
        batch_size: The number of examples in a step.
        count: The number of examples in the data set.
        seed: The run's seed.

    Returns:
        The examples' indices and a seed for each example, both [batch_size]. An example's seed depends only on the
        run's seed, the epoch and its index.

    Example:
        >>> indices, seeds = batch_at(step=1, batch_size=4, count=4, seed=0)
        >>> sorted(indices.tolist())
        [0, 1, 2, 3]
    """
    position, end = (step - 1) * batch_size, step * batch_size
    indices, seeds = [], []
    for epoch in range(position // count, (end - 1) // count + 1):
        order = _shuffle(seed, epoch, count)[max(position - epoch * count, 0) : end - epoch * count]
        indices.append(order)
        seeds.append(mix_bits(order.astype(np.uint64) + np.uint64(derive_seed(seed, "example", epoch))))
    return np.concatenate(indices), np.concatenate(seeds)


@lru_cache(maxsize=4)
def _shuffle(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng(derive_seed(seed, "shuffle", epoch)).permutation(count)


def mix_bits(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply SplitMix64's finaliser, which turns neighbouring numbers into unrelated bits."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def held_out_mask(draws: ArrayLike, fraction: float) -> NDArray[np.bool_]:
    """Decide which examples are held out of training.

    An example is held out if its draw is below `fraction`, so adding examples moves no others. If that leaves a side
    empty, the example with the nearest draw fills it. Only that example can change sides when more are added.

    Args:
        draws: A number in [0, 1) for each example that depends only on that example, such as a hash of its name, [n].
        fraction: The share to hold out. With 0, or with only one distinct draw, nothing is held out.

    Returns:
        True for the held-out examples, [n].
    """
    draws = np.asarray(draws)
    if fraction == 0:
        return np.zeros(len(draws), bool)
    held: NDArray[np.bool_] = (draws < fraction) | (draws == draws.min())
    held[draws == draws.max()] = False
    return held
