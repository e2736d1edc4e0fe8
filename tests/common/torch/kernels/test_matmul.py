import pytest
import torch
import torch.nn.functional as F

from trainkeel.torch.kernels import matmul, switch


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 256), (256, 64)])
@pytest.mark.parametrize("frozen", [False, True])
def test_onednn_has_float32s_precision_up_to_second_derivatives(monkeypatch, inputs, outputs, frozen):
    monkeypatch.setattr(switch, "is_amd_with_avx512", lambda: True)
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(4, 150, 2 * inputs)[..., ::2],
        torch.randn(outputs, inputs + 3)[:, 3:],
        torch.randn(outputs),
    )
    assert matmul.takes_onednn(x, weight) and not matmul.takes_onednn(x[:1], weight)

    def derivatives(function, *given):
        wanted = [a.requires_grad_() for a in given[: 1 if frozen else 3]]
        y = function(*given)
        first = torch.autograd.grad(y.square().sum() + y.sum(), wanted, create_graph=True)
        return y, *first, *torch.autograd.grad(first[0].square().sum(), wanted)

    exact = derivatives(F.linear, x.double(), weight.double(), bias.double())
    for got, expected in zip(derivatives(matmul.linear, x, weight, bias), exact, strict=True):
        assert (got - expected).abs().max() < 1e-5 * expected.abs().max()
    torch.testing.assert_close(
        torch.vmap(matmul.linear, (0, None))(x[None], weight)[0], x @ weight.T, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("cause", ["switched off", "operator missing"])
def test_the_plain_form_takes_over(monkeypatch, cause):
    monkeypatch.setattr(switch, "is_amd_with_avx512", lambda: True)
    if cause == "switched off":
        monkeypatch.setenv("TRAINKEEL_FAST_PATHS", "0")
    else:
        monkeypatch.setattr(torch.ops, "mkldnn", object(), raising=False)
    x, weight = torch.randn(600, 64), torch.randn(256, 64)
    assert not matmul.takes_onednn(x, weight)
    assert torch.equal(matmul.linear(x, weight), F.linear(x, weight))
