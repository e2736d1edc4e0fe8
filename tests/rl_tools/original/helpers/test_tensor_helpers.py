import json
import math

import numpy as np
import pytest
import torch
from torch import nn

from rl_tools import Every, Once, compute_global_norm, compute_rms, convert, to_np, weight_init_


def test_norms_take_a_generator_of_mixed_and_strided_tensors():
    tensors = [torch.randn(5, 7).T, None, torch.randn(9)[::2].bfloat16(), torch.arange(4)]
    flat = np.concatenate([x.double().numpy().ravel() for x in tensors if x is not None])
    assert float(compute_global_norm(iter(tensors))) == pytest.approx(np.linalg.norm(flat), rel=1e-5)
    assert float(compute_rms(iter(tensors))) == pytest.approx(np.sqrt(np.mean(flat**2)), rel=1e-5)


def test_convert_keeps_a_mask():
    assert convert(np.ma.masked_equal([1.0, -999], -999)).tolist() == [1, None]


def test_a_norm_stays_on_its_device():
    norm = compute_rms([torch.empty(3, device="meta"), torch.empty(2, device="meta", dtype=torch.half)])
    assert (norm.device.type, norm.shape) == ("meta", ())


def test_conversions_take_tensors_with_gradients():
    x = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    assert to_np(x).tolist() == convert({"x": x})["x"].tolist() == [1, 1]


def test_convert_at_the_limits():
    assert convert([-(2**15), 2**15 - 1], 16).tolist() == [-32768, 32767]
    assert convert(np.zeros(0, np.int64)).dtype == np.int32
    with pytest.raises(OverflowError, match="int64"):
        convert(np.uint64(2**63), 64)
    with pytest.raises(ValueError, match="precision"):
        convert([1.0], 8)


@pytest.mark.parametrize(("fan_type", "fan"), [("in", 20 * 9), ("out", 80 * 9), ("avg", 50 * 9)])
def test_weights_have_variance_one_over_fan(fan_type, fan):
    torch.manual_seed(0)
    conv = nn.Conv2d(20, 80, 3).requires_grad_(False)
    weight_init_(conv, fan_type)
    assert float(conv.weight.var()) == pytest.approx(1 / fan, rel=0.03)
    assert float(conv.weight.abs().max()) == pytest.approx(2 * 1.1368 / math.sqrt(fan), rel=0.01)
    assert not conv.bias.any()


def test_norms_start_as_the_identity_and_other_vectors_are_left():
    norms = [nn.LayerNorm(4), nn.LayerNorm((4, 4)), nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.RMSNorm(4)]
    model = nn.Sequential(*norms, nn.RMSNorm(4, elementwise_affine=False), nn.PReLU())
    for parameter in model.parameters():
        nn.init.constant_(parameter, 7)
    model.apply(weight_init_)
    assert all((norm.weight == 1).all() for norm in norms)
    assert not any(norm.bias.any() for norm in norms[:-1])
    assert model[-1].weight.item() == 7


def test_initialising_on_the_meta_device():
    model = nn.Sequential(nn.Linear(3, 4), nn.RMSNorm(4)).to("meta").apply(weight_init_)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_an_unknown_fan_is_refused():
    with pytest.raises(ValueError, match="'both'"):
        weight_init_(nn.Linear(2, 2), "both")


@pytest.mark.parametrize("stop", [0, 1, 7])
def test_counters_resume(stop):
    steps, straight = np.arange(3, 60, 4), (Every(2.5), Once())
    expected = [(straight[0](step), straight[1]()) for step in steps]
    first, second = (Every(2.5), Once()), (Every(2.5), Once())
    got = [(first[0](step), first[1]()) for step in steps[:stop]]
    for old, new in zip(first, second, strict=True):
        new.load_state_dict(json.loads(json.dumps(old.state_dict())))
    assert got + [(second[0](step), second[1]()) for step in steps[stop:]] == expected
