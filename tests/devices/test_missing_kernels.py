"""The replacements for operations that MPS lacks, or that have no deterministic gradient on CUDA."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from layered_flux.posters.sampling import _gather_corners
from lsgm_utils.diffusion.sde import make_sde
from tests.devices.stand_ins import Watch
from tokenizer_train.training.perceptual import _resize_by_matmuls


def assert_same_with_gradients(ours, theirs):
    x = torch.randn(2, 3, 9, 14, generator=torch.Generator().manual_seed(0), requires_grad=True)
    results = [(y := function(x), *torch.autograd.grad(y.sin().sum(), x)) for function in (ours, theirs)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [(4, 5), (20, 6), (9, 14)])
def test_matmuls_resize_as_torch_does(size):
    assert_same_with_gradients(
        lambda x: _resize_by_matmuls(x, size), lambda x: F.interpolate(x, size, mode="bilinear", antialias=True)
    )


def test_gathering_samples_as_torch_does():
    places = 3 * torch.rand(2, 11, 7, 2, generator=torch.Generator().manual_seed(0)) - 1.5
    assert_same_with_gradients(
        lambda x: _gather_corners(x, places),
        lambda x: F.grid_sample(x, places, padding_mode="border", align_corners=False),
    )


@pytest.mark.parametrize("kind", ["vpsde", "sub_vpsde"])
def test_diffusion_times_need_neither_ndtri_nor_float64_on_mps(kind):
    on_device = []

    class Listing(Watch):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            if result.is_meta:
                on_device.append((func, result.dtype))
            return result

    u = torch.zeros(3, device="meta")
    with mock.patch.object(torch.Tensor, "is_mps", property(lambda x: x.is_meta)), Listing():
        times = make_sde(kind).importance_sample(u, "drop_all_iw", 0.01)
    assert all(x.is_meta for x in times)
    assert set(on_device) == {(torch.ops.aten._to_copy.default, torch.float32)}
