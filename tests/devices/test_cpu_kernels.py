"""The operations that are written out for a CPU, against torch's plain forms."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from layered_flux.models import kernels
from tokenizer_train.models import fused
from trainkeel.torch.kernels import matmul as products

TARGETS = torch.arange(40) * 64 % 600  # In each of three blocks, and at the start of one.


def gelu(x):
    return F.gelu(x, approximate="tanh")


@pytest.mark.parametrize(
    ("ours", "plain", "shapes"),
    [
        (fused.scaled_unit, lambda x, gain: F.normalize(x, dim=-1) * gain, [(3, 5, 2, 8), (8,)]),
        (fused.scaled_unit, lambda x, gain: F.normalize(x, dim=-1) * gain, [(3, 5, 8), (1, 1, 8)]),
        (fused.scaled_unit, lambda x, gain: F.normalize(x, dim=-1) * gain, [(3, 5, 8), (3, 1, 8)]),
        (fused.gated_gelu, lambda a, g: a * gelu(g), [(2, fused.FEW), (2, fused.FEW)]),
        (kernels.Gelu(), gelu, [(1000,)]),
        (
            lambda h, weight: fused.linear_cross_entropy(h, weight, TARGETS),
            lambda h, weight: F.cross_entropy(h @ weight.T, TARGETS, reduction="none"),
            [(40, 6), (600, 6)],
        ),
    ],
)
def test_values_and_gradients(ours, plain, shapes, monkeypatch):
    monkeypatch.setattr(fused, "LOGITS_AT_ONCE", 1)
    torch.manual_seed(0)
    inputs = [(4 * torch.randn(shape)).requires_grad_() for shape in shapes]
    got, expected = ours(*inputs), plain(*(x.double() for x in inputs)).float()
    pull = torch.randn_like(got)
    found = [(y, *torch.autograd.grad(y, inputs, pull, retain_graph=True)) for y in (got, got, expected)]
    torch.testing.assert_close(found[0], found[2], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(found[0], found[1], atol=0, rtol=0)  # An adaptive GAN weight goes back twice.


def assert_near(ours, plain, inputs, rel):
    """Values and gradients, by their norms."""
    got, expected = ours(*inputs), plain(*(x.double() for x in inputs))
    pull = torch.randn_like(got)
    for x, y in zip(*((z, *torch.autograd.grad(z, inputs, pull.to(z.dtype))) for z in (got, expected)), strict=True):
        assert (x - y).norm() <= rel * y.norm()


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


@pytest.mark.parametrize("options", [{"causal": True}, {"mask": torch.arange(20)[None] < 15}])
def test_attention_in_bfloat16_leaves_torchs_settings_alone(monkeypatch, options):
    monkeypatch.setattr(products, "_amd_with_avx512", lambda: True)
    torch.manual_seed(0)
    attend = partial(products.attention, **options)
    assert_near(attend, attend, [torch.randn(2, 3, 20, 16).bfloat16().requires_grad_() for _ in "qkv"], rel=0.02)
    assert torch.backends.cuda.flash_sdp_enabled() and not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()


def test_a_row_of_zeros_has_a_finite_norm_and_gradient():
    x = torch.zeros(2, 8, requires_grad=True)
    for y in (fused.unit(x), fused.scaled_unit(x, torch.ones(8))):
        assert not y.any() and torch.autograd.grad(y.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("p", [0, 0.1, 0.9, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_keeps_its_share_and_the_mean(p, dtype):
    torch.manual_seed(0)
    y = fused.dropout(torch.ones(100_001, 3, dtype=dtype), p).float()
    assert (y == 0).float().mean(0).tolist() == pytest.approx([p] * 3, abs=0.005)
    assert y.mean().item() == pytest.approx(float(p < 1), abs=0.02)


@torch.no_grad()
def test_the_rms_norm():
    norm, x = torch.nn.RMSNorm(8, 0.1), torch.randn(3, 4, 8)
    norm.weight.normal_()
    torch.testing.assert_close(kernels.rms_norm(norm, x), norm(x))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 256), (256, 64)])
@pytest.mark.parametrize("frozen", [False, True])
def test_onednn_has_float32s_precision_up_to_second_derivatives(monkeypatch, inputs, outputs, frozen):
    monkeypatch.setattr(products, "_amd_with_avx512", lambda: True)
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(4, 150, 2 * inputs)[..., ::2],
        torch.randn(outputs, inputs + 3)[:, 3:],
        torch.randn(outputs),
    )
    assert products.takes_onednn(x, weight) and not products.takes_onednn(x[:1], weight)

    def derivatives(function, *given):
        wanted = [a.requires_grad_() for a in given[: 1 if frozen else 3]]
        y = function(*given)
        first = torch.autograd.grad(y.square().sum() + y.sum(), wanted, create_graph=True)
        return y, *first, *torch.autograd.grad(first[0].square().sum(), wanted)

    exact = derivatives(F.linear, x.double(), weight.double(), bias.double())
    for got, expected in zip(derivatives(products.linear, x, weight, bias), exact, strict=True):
        assert (got - expected).abs().max() < 1e-5 * expected.abs().max()
    torch.testing.assert_close(
        torch.vmap(products.linear, (0, None))(x[None], weight)[0], x @ weight.T, atol=1e-3, rtol=0
    )
