import pytest
import torch
from torch import nn

from trainkeel import UserError
from trainkeel.torch import start_from


def network(*widths):
    return nn.Sequential(*(nn.Linear(width, width) for width in widths))


def test_a_model_may_grow_far_beyond_the_stored_one(caplog):
    stored, model = network(4), network(4, 64)
    assert start_from(model, stored.state_dict(), "net", "old") == ["1.weight", "1.bias"]
    assert torch.equal(model[0].weight, stored[0].weight)
    assert "initialised anew: 1.weight, 1.bias" in caplog.text


def test_stored_tensors_that_have_no_place_are_named(caplog):
    assert start_from(network(4), network(4, 64).state_dict(), "net", "old") == []
    assert "not used from the net of old: 1.weight, 1.bias" in caplog.text


def test_a_few_matching_tensors_are_not_enough():
    with pytest.raises(UserError, match=r"run\.init_from=old: its net has other sizes, such as at 1\.weight"):
        start_from(network(2, 16), network(2, 32).state_dict(), "net", "old")
