"""RMSNorm against torch's own, in float64."""

import pytest
import torch
import torch.nn.functional as F

from trainkeel.torch.kernels import rms_norm


@pytest.mark.parametrize("fast", ["0", "1"])
@pytest.mark.parametrize("learns_gain", [False, True])
def test_values_and_gradients_are_torchs(monkeypatch, fast, learns_gain):
    monkeypatch.setenv("TRAINKEEL_FAST_PATHS", fast)
    torch.manual_seed(0)
    x, gain = (torch.randn(2, 5, 3, 16) + 1).requires_grad_(), torch.randn(16, requires_grad=learns_gain)
    grad = torch.randn(2, 3, 5, 16).transpose(1, 2)  # Attention hands back such a gradient.
    inputs = [x, gain] if learns_gain else [x]
    ours, exact = rms_norm(x, gain, 1e-2), F.rms_norm(x.double(), (16,), gain.double(), 1e-2).float()
    torch.testing.assert_close(ours, exact)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, grad), torch.autograd.grad(exact, inputs, grad))
