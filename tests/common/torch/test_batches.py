import random

import numpy as np
import pytest
import torch

from tests.processes import python, run
from trainkeel import Ranks, UserError
from trainkeel.torch import Batches
from trainkeel.vision import DataConfig, open_images


class Noisy:
    def __init__(self):
        self.loaded = 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.loaded += 1
        return index, torch.rand(()) + np.random.rand() + random.random()


@pytest.mark.parametrize("first", [4, 6])  # Inside the second epoch, and at the start of the third.
@pytest.mark.parametrize("workers", [0, 2])
def test_a_step_has_the_same_batch_and_augmentation_however_it_is_reached(first, workers):
    straight, dataset = Batches(Noisy(), 4, seed=1), Noisy()
    expected = [straight.at(step) for step in range(1, 9)][first - 1 :]
    resumed, before = Batches(dataset, 4, seed=1, workers=workers), torch.get_rng_state()
    torch.testing.assert_close([resumed.at(step) for step in range(first, 9)], expected, rtol=0, atol=0)
    resumed.close()
    assert torch.equal(torch.get_rng_state(), before)
    assert dataset.loaded == (0 if workers else 4 * len(expected))  # Skipped batches are not replayed.


def test_a_users_random_images_follow_the_seeds():
    class Pictures:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return np.random.randint(0, 255, (8, 8, 3), np.uint8)

    batches = Batches(open_images(Pictures(), DataConfig()), 4)
    first, second, again = (batches.at(step)["images"] for step in (1, 2, 1))
    assert torch.equal(first, again) and not torch.equal(first.sum(), second.sum())


def test_ranks_split_a_batch_and_count_each_example_once():
    ranks = [type("Rank", (Ranks,), {"rank": rank, "size": 3})() for rank in range(3)]
    shares = [Batches(Noisy(), 6, ranks=rank) for rank in ranks]
    assert torch.equal(torch.cat([share.at(2)[1] for share in shares]), Batches(Noisy(), 6).at(2)[1])
    assert sorted(int(index) for share in shares for batch in share.in_order() for index in batch[0]) == list(range(10))
    with pytest.raises(UserError, match="batch_size=32 does not divide over 3 processes; use 30 or 33"):
        ranks[0].share(32)


@pytest.mark.slow
def test_an_error_ends_a_process_whose_workers_are_still_loading():
    script = """
import torch
from trainkeel.torch import Batches
batches = Batches(torch.zeros(99, 2), 2, workers=1)
stream = batches.in_order()
next(stream), batches.at(1), 1 / 0
"""
    assert run(python("-c", script), status=1).stderr.endswith("ZeroDivisionError: division by zero\n")
