import pytest
import torch
import torch.nn.functional as F

from tests.common.torch.kernels.comparing import assert_near
from tokenizer_train.models import cross_entropy

TARGETS = torch.arange(40) * 64 % 600  # In each of three blocks, and at the start of one.


@pytest.mark.parametrize("certainty", [0, 2])  # At 2, the targets' probabilities are within 1e-3 of 1.
def test_the_cross_entropy_in_bfloat16(monkeypatch, certainty):
    monkeypatch.setattr(cross_entropy, "LOGITS_AT_ONCE", 1)
    torch.manual_seed(0)
    weight = F.normalize(torch.randn(600, 64)) * 3
    h = certainty * weight[TARGETS] + 0.3 * torch.randn(40, 64)
    assert_near(
        lambda h, weight: cross_entropy.linear_cross_entropy(h, weight, TARGETS),
        lambda h, weight: F.cross_entropy(h @ weight.T, TARGETS, reduction="none"),
        [x.bfloat16().requires_grad_() for x in (h, weight)],
        rel=0.05,
    )


def test_the_cross_entropy_has_the_plain_forms_values_and_gradients(monkeypatch):
    monkeypatch.setattr(cross_entropy, "LOGITS_AT_ONCE", 1)
    torch.manual_seed(0)
    h, weight = inputs = [(4 * torch.randn(shape)).requires_grad_() for shape in [(40, 6), (600, 6)]]
    got = cross_entropy.linear_cross_entropy(h, weight, TARGETS)
    expected = F.cross_entropy(h.double() @ weight.double().T, TARGETS, reduction="none").float()
    pull = torch.randn_like(got)
    found = [(y, *torch.autograd.grad(y, inputs, pull, retain_graph=True)) for y in (got, got, expected)]
    torch.testing.assert_close(found[0], found[2], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(found[0], found[1], atol=0, rtol=0)  # An adaptive GAN weight goes back twice.


def test_the_switch_turns_the_fast_path_off(monkeypatch):
    monkeypatch.setattr(cross_entropy, "LOGITS_AT_ONCE", 1)
    monkeypatch.setenv("TRAINKEEL_FAST_PATHS", "0")
    h, weight = torch.randn(40, 6, requires_grad=True), torch.randn(600, 6)
    expected = F.cross_entropy(F.linear(h, weight), TARGETS, reduction="none")
    assert torch.equal(cross_entropy.linear_cross_entropy(h, weight, TARGETS), expected)
