import pytest
import torch

from trainkeel.torch.kernels import rotate


@pytest.mark.parametrize("fast_paths", ["1", "0"])
def test_both_forms_multiply_each_pair_by_its_rotation_matrix(monkeypatch, fast_paths):
    monkeypatch.setenv("TRAINKEEL_FAST_PATHS", fast_paths)
    torch.manual_seed(0)
    x, angles = torch.randn(2, 5, 8, requires_grad=True), torch.randn(5, 4)
    cos, sin = angles.cos(), angles.sin()
    matrices = torch.stack([cos, -sin, sin, cos], -1).view(5, 4, 2, 2)
    expected = (matrices @ x.view(2, 5, 4, 2, 1)).view_as(x)
    got = rotate(x, torch.stack([cos, sin], -1))
    pull = torch.randn_like(x)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.autograd.grad(got, x, pull), torch.autograd.grad(expected, x, pull))
