import pytest
import torch
import torch.nn.functional as F

from tests.common.torch.kernels.comparing import assert_near
from tokenizer_train.models import fused
from tokenizer_train.models.layers import unit

TARGETS = torch.arange(40) * 64 % 600  # In each of three blocks, and at the start of one.


@pytest.mark.parametrize("certainty", [0, 2])  # At 2, the targets' probabilities are within 1e-3 of 1.
def test_the_cross_entropy_in_bfloat16(monkeypatch, certainty):
    monkeypatch.setattr(fused, "LOGITS_AT_ONCE", 1)
    torch.manual_seed(0)
    weight = F.normalize(torch.randn(600, 64)) * 3
    h = certainty * weight[TARGETS] + 0.3 * torch.randn(40, 64)
    assert_near(
        lambda h, weight: fused.linear_cross_entropy(h, weight, TARGETS),
        lambda h, weight: F.cross_entropy(h @ weight.T, TARGETS, reduction="none"),
        [x.bfloat16().requires_grad_() for x in (h, weight)],
        rel=0.05,
    )


def test_a_row_of_zeros_has_a_finite_norm_and_gradient():
    x = torch.zeros(2, 8, requires_grad=True)
    y = unit(x)
    assert not y.any() and torch.autograd.grad(y.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("p", [0, 0.1, 0.9, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_keeps_its_share_and_the_mean(p, dtype):
    torch.manual_seed(0)
    y = fused.dropout(torch.ones(100_001, 3, dtype=dtype), p).float()
    assert (y == 0).float().mean(0).tolist() == pytest.approx([p] * 3, abs=0.005)
    assert y.mean().item() == pytest.approx(float(p < 1), abs=0.02)


def test_the_cross_entropy_has_the_plain_forms_values_and_gradients(monkeypatch):
    monkeypatch.setattr(fused, "LOGITS_AT_ONCE", 1)
    torch.manual_seed(0)
    h, weight = inputs = [(4 * torch.randn(shape)).requires_grad_() for shape in [(40, 6), (600, 6)]]
    got = fused.linear_cross_entropy(h, weight, TARGETS)
    expected = F.cross_entropy(h.double() @ weight.double().T, TARGETS, reduction="none").float()
    pull = torch.randn_like(got)
    found = [(y, *torch.autograd.grad(y, inputs, pull, retain_graph=True)) for y in (got, got, expected)]
    torch.testing.assert_close(found[0], found[2], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(found[0], found[1], atol=0, rtol=0)  # An adaptive GAN weight goes back twice.
