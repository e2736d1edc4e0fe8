"""Seeds for the global generators, in the main process and in a loader's workers."""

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
    """Seed Python, numpy and torch on all devices. `PYTHONHASHSEED` is set too, which only new processes read."""
    seed = int(seed)
    _seed_python_and_numpy(seed)
    torch.manual_seed(seed)
    os.environ["PYTHONHASHSEED"] = str(seed % 2**32)  # Python does not start with one outside this range.


def worker_init_fn(worker_id: int) -> None:
    """Seed Python and numpy from the seed that the loader gave to this worker's torch."""
    _seed_python_and_numpy(torch.initial_seed() % 2**32)


def make_worker_init_fn(base_seed: int) -> Callable[[int], None]:
    """A picklable `worker_init_fn` that gives Python, numpy and torch a stream for each worker, rank and epoch."""
    return partial(_seed_worker, int(base_seed), current_rank())


def _seed_worker(base_seed: int, rank: int, worker_id: int) -> None:
    # The rank is asked for twice: the group may not have existed yet, and a spawned worker is not in it.
    # The loader draws a new torch seed for its workers in each epoch.
    seed_globals(base_seed, "worker", worker_id, rank or current_rank(), torch.initial_seed())
