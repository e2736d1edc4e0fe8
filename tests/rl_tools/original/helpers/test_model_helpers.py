import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import rl_tools
from rl_tools import recursively_collect_optim_state_dict as collect
from rl_tools import recursively_load_optim_state_dict as load


def holder(rate):
    """Optimizers in every kind of place, with a cycle."""
    model = nn.Sequential(nn.Linear(2, 2))
    a, b, c, d, e = (torch.optim.SGD(model.parameters(), lr=rate + i) for i in range(5))
    model.main, model[0].own, model.many, model.named = a, b, [None, (c,)], {"x.y": d, 3: e}
    model.schedule = SimpleNamespace(optimizer=a, owner=model, library=torch)
    return model


def rates(model):
    return {path: state["param_groups"][0]["lr"] for path, state in collect(model).items()}


def test_optimizers_are_found_and_loaded_wherever_they_are():
    fresh = holder(100)
    load(fresh, collect(holder(1)))
    assert rates(fresh) == {"main": 1, "schedule.optimizer": 1, "0.own": 2, "many.1.0": 3, "named.x.y": 4, "named.3": 5}


def test_collecting_does_not_hide_a_later_child():
    model, child = holder(1), nn.Identity()
    collect(model)
    model.add_module("0", child)
    assert getattr(model, "0") is child


def test_an_unknown_path_loads_nothing():
    model, states = holder(100), collect(holder(1))
    with pytest.raises(AttributeError, match=r"many\.2"):
        load(model, states | {"many.2": states["main"]})
    assert rates(model)["main"] == 100


def test_the_tree_counts_tied_parameters_once_and_prints_the_largest_first(capsys):
    model = nn.Sequential(nn.Linear(1, 2), nn.Linear(40, 40), nn.Linear(40, 40))
    model[2].weight = model[1].weight
    tree = rl_tools.build_module_tree(model, "net")
    assert tree["total"] == sum(parameter.numel() for parameter in model.parameters())
    rl_tools.print_module_tree(tree)
    assert capsys.readouterr().out.splitlines()[:6] == [
        "      1,684 net",
        "        1,640 net/1",
        "          1,600 net/1/weight",
        "             40 net/1/bias",
        "           40 net/2",
        "             40 net/2/bias",
    ]


def test_parameter_statistics(capsys):
    model = nn.Sequential(nn.Linear(2, 1))
    model[0].weight.data = torch.tensor([[3.0, 4.0]])
    model[0].bias.requires_grad_(False)
    rl_tools.print_param_stats(model)
    header, rule, row = capsys.readouterr().out.splitlines()
    assert header.split() == ["Parameter", "Mean", "Std", "L2", "norm", "RMS"]
    assert rule == "-" * 121
    assert row.split() == ["0/weight", "3.500e+00", "5.000e-01", "5.000e+00", "3.536e+00"]


def test_seeding_gives_each_librarys_own_stream():
    rl_tools.set_seed_everywhere(5)
    assert random.random() == random.Random(5).random()
    assert np.random.rand() == np.random.RandomState(5).rand()
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(5))


def test_deterministic_run(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before = torch.are_deterministic_algorithms_enabled()
    try:
        rl_tools.enable_deterministic_run()
        assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    finally:
        torch.use_deterministic_algorithms(before)


def test_the_benchmark_prints_what_it_keeps(capsys):
    with rl_tools.CudaBenchmark("sum") as timer:
        torch.ones(3).sum()
    assert capsys.readouterr().out == f"sum {timer.seconds}\n"
