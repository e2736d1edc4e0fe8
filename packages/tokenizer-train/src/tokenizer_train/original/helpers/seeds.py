"""Seeding the global random generators, in the main process and in a data loader's workers."""

import os
import random
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from tokenizer_train.original.helpers.processes import current_rank
from trainkeel.seeding import seed_globals


def _seed_python_and_numpy(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_everything(seed: int) -> None:
    """Seed Python, NumPy, and torch on all devices. Also set `PYTHONHASHSEED`, which only new processes read.

    Args:
        seed: The seed.
    """
    seed = int(seed)
    _seed_python_and_numpy(seed)
    torch.manual_seed(seed)
    os.environ["PYTHONHASHSEED"] = str(seed % 2**32)  # Python refuses to start with a value outside this range.


def worker_init_fn(worker_id: int) -> None:
    """Seed Python and NumPy in a data loader's worker, from the seed that the loader gave to torch.

    Args:
        worker_id: Not used, because torch's seed already differs between workers.
    """
    _seed_python_and_numpy(torch.initial_seed() % 2**32)


def make_worker_init_fn(base_seed: int) -> Callable[[int], None]:
    """Make a `worker_init_fn` that seeds Python, NumPy and torch differently for each worker, rank and epoch.

    Args:
        base_seed: The seed from which all others are derived.

    Returns:
        A function for `DataLoader(worker_init_fn=...)`. It can be pickled.
    """
    return partial(_seed_worker, int(base_seed), current_rank())


def _seed_worker(base_seed: int, rank: int, worker_id: int) -> None:
    # The rank is read both here and earlier: the process group may have started since, but a spawned worker is not
    # in it. Torch's seed makes the epochs differ, because the loader draws a new one for each.
    seed_globals(base_seed, "worker", worker_id, rank or current_rank(), torch.initial_seed())
