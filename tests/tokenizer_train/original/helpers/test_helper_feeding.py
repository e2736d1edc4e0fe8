import os
import pickle
import random
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tokenizer_train import (
    InfiniteIterator,
    generate_uniform_labels,
    make_worker_init_fn,
    print0,
    seed_everything,
    worker_init_fn,
)


def draws(_=None):
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_seed_everything_uses_the_seed_as_it_is(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    seed_everything(np.int64(7))
    own = torch.rand((), generator=torch.Generator().manual_seed(7)).item()
    assert draws() == (random.Random(7).random(), np.random.RandomState(7).rand(), own)
    assert os.environ["PYTHONHASHSEED"] == "7"


def test_a_worker_takes_its_seed_from_torch():
    torch.manual_seed(2**32 + 5)
    worker_init_fn(3)
    assert draws()[:2] == (random.Random(5).random(), np.random.RandomState(5).rand())


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_real_workers_differ_by_epoch_and_repeat_by_run():
    def two_epochs():
        options = {"worker_init_fn": make_worker_init_fn(1), "generator": torch.Generator().manual_seed(0)}
        loader = DataLoader(range(2), num_workers=2, collate_fn=draws, multiprocessing_context="fork", **options)
        return [value for _ in range(2) for batch in loader for value in batch]

    first = two_epochs()
    assert len(set(first)) == 2 * 2 * 3
    assert two_epochs() == first


def test_a_pickled_initialiser_tells_seeds_workers_and_ranks_apart(monkeypatch):
    def stream(base, worker, rank):
        monkeypatch.setenv("RANK", str(rank))
        pickled = pickle.dumps(make_worker_init_fn(base))
        monkeypatch.delenv("RANK")
        torch.manual_seed(0)
        pickle.loads(pickled)(worker)
        return draws()

    assert len({stream(*key) for key in [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (1000, 0, 0), (0, 0, 0)]}) == 5


@pytest.mark.parametrize(
    ("rank", "local_rank", "printed"), [(None, None, True), ("0", "1", True), ("8", "0", False), (None, "1", False)]
)
def test_only_the_first_process_of_the_first_machine_prints(rank, local_rank, printed, monkeypatch, capsys):
    for name, value in ("RANK", rank), ("LOCAL_RANK", local_rank):
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name, raising=False)
    print0("a", 1, sep="-")
    assert capsys.readouterr().out == "a-1\n" * printed


def test_the_saved_generator_state_replays_the_current_pass():
    def endless(generator):
        return InfiniteIterator(DataLoader(range(8), None, shuffle=True, generator=generator), generator)

    straight = endless(torch.Generator().manual_seed(0))
    items = list(islice(straight, 19))
    assert sorted(items[:8]) == sorted(items[8:16]) == list(range(8)) and items[:8] != items[8:16]
    assert straight.total_yielded == 19
    resumed = endless(torch.Generator().set_state(straight._pre_epoch_gen_state))
    assert list(islice(resumed, 23)) == items[16:] + list(islice(straight, 20))


def test_an_iterable_that_runs_dry_is_an_error():
    endless = InfiniteIterator(iter([None]))
    assert next(endless) is None
    with pytest.raises(ValueError, match="only once"):
        next(endless)


@pytest.mark.parametrize(("samples", "lengths"), [(11, [3, 3, 5]), (2, [0, 0, 2])])
def test_the_ranks_labels_join_up(samples, lengths):
    ranks = [SimpleNamespace(process_index=rank, num_processes=3, device="cpu") for rank in range(3)]
    parts = [generate_uniform_labels(num_samples=samples, num_classes=5, accelerator=rank) for rank in ranks]
    assert [len(part) for part in parts] == lengths
    assert torch.cat(parts).tolist() == [i % 4 for i in range(samples)]


def test_labels_with_the_null_class(accelerator):
    labels = generate_uniform_labels(num_samples=3, num_classes=2, accelerator=accelerator, exclude_uncond=False)
    assert labels.tolist() == [0, 1, 0] and labels.dtype == torch.int64
    with pytest.raises(ValueError, match="0 classes"):
        generate_uniform_labels(num_samples=3, num_classes=1, accelerator=accelerator)
