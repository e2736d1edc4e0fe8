import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tokenizer_train as tt
from tests.tokenizer_train.recordings import NAMES, Recording
from tokenizer_train.config import PRESETS, DiscriminatorConfig, LossConfig
from tokenizer_train.models import quantizer
from tokenizer_train.models.sampling import sample_ids
from tokenizer_train.models.unit_length import unit
from tokenizer_train.training.gan import Adversary, adaptive_weight
from tokenizer_train.training.perceptual import PerceptualLoss
from trainkeel import UserError


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", NAMES)
def test_decoding_the_tokens_is_the_reconstruction_and_changes_no_state(name):
    r = Recording(name)
    model = copy.deepcopy(r.tokenizer).train()
    with torch.no_grad():
        assert torch.equal(model.decode(model.encode(r.images, r.labels), r.labels), model(r.images, r.labels)[0])
    torch.testing.assert_close(model.state_dict(), r.tokenizer.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("size", [40, 1024])  # The second size can be searched by blocks.
@pytest.mark.parametrize("fast", ["0", "1"])
@pytest.mark.parametrize("rows", [7, 8])  # Eight rows can be split into groups.
def test_nearest_codes_in_chunks_are_the_plain_argmax(monkeypatch, size, fast, rows):
    monkeypatch.setenv("TRAINKEEL_FAST_PATHS", fast)
    monkeypatch.setattr(quantizer, "SCORES_ON_CPU", rows * size)
    u, codes = torch.randn(100, 5), torch.randn(size, 5)
    assert torch.equal(quantizer.nearest_codes(u, codes), (u @ codes.T).argmax(1))


def test_a_row_of_zeros_has_a_finite_norm_and_gradient():
    x = torch.zeros(2, 8, requires_grad=True)
    y = unit(x)
    assert not y.any() and torch.autograd.grad(y.sum(), x)[0].isfinite().all()


def test_unit_length_has_the_value_and_gradient_of_normalize():
    x, pull = torch.randn(3, 5, 8, requires_grad=True), torch.randn(3, 5, 8)
    got, expected = ((y, *torch.autograd.grad(y, x, pull)) for y in (unit(x), torch.nn.functional.normalize(x, dim=-1)))
    torch.testing.assert_close(got, expected)


def test_a_large_batch_gives_the_same_result():
    r = Recording("prologue")
    large = r.tokenizer(r.images.repeat(20, 1, 1, 1)).reconstruction
    assert r.matches("reconstruction", large[-4:])


def test_hidden_rows_see_separators_and_keep_their_targets():
    r = Recording("prologue")
    other, hide = torch.cat([r.tokens[:, :4], r.tokens[:, 4:].flip(1)], 1), torch.tensor([True, True, False, False])
    a, b = r.prior(r.tokens, r.labels, hide=hide), r.prior(other, r.labels, hide=hide)
    assert torch.equal(a[:2], b[:2]) and r.matches("logits", torch.cat([r.want["logits"][:2], a[2:]]))
    inputs = torch.cat(
        [r.prior.bos_emb(r.labels)[:, None], r.prior.semantic_emb(r.prior.to_sequence(r.tokens)[:, :-1])], 1
    )
    inputs[:, 5:] = r.prior.semantic_emb.weight[52]
    torch.testing.assert_close(a[:2], r.prior.ar_model(inputs)[:2])
    targets = F.cross_entropy(a[0, 5:], r.tokens[0, 4:], reduction="none")
    torch.testing.assert_close(r.prior.nats(r.tokens, r.labels, hide=hide)[0, 5:], targets)


def test_zero_turns_one_span_off_and_is_the_null_class_in_two():
    r, zero = Recording("prologue"), tt.Guidance(0)
    null = torch.full_like(r.labels, 5)
    assert torch.equal(r.prior.sample(r.labels, guidance=zero, top_k=1), r.prior.sample(r.labels, top_k=1))
    both = r.prior.sample(r.labels, guidance=zero, prologue_guidance=zero, top_k=1)
    assert torch.equal(both, r.prior.sample(null, top_k=1))


@pytest.mark.parametrize("length", [2, 4, 9, 20])
def test_any_prefix_continues_as_sampling_did(length):
    r, settings = Recording("prologue"), {"guidance": tt.Guidance(3, "linear"), "temperature": 0}
    tokens = r.prior.sample(r.labels, **settings)
    assert torch.equal(r.prior.sample(r.labels, prefix=tokens[:, :length], **settings), tokens)


def test_drawing_never_picks_an_impossible_id():
    logits = torch.tensor([[-math.inf, 0.0, 0.0, -math.inf]]).expand(2, -1)
    assert sample_ids(logits, torch.tensor([[0.0], [1 - 2**-24]]), 1.0, 0, 1.0).tolist() == [2, 1]


def test_misfits_are_named():
    r = Recording("prologue")
    with pytest.raises(UserError, match=r"rows of 20 tokens, got the shape \[4, 40\]"):
        r.tokenizer.decode(r.tokens.repeat(1, 2))
    with pytest.raises(UserError, match=r"id 12 at position 0 is outside the codebook, 0\.\.11"):
        r.prior.sample(r.labels, prefix=torch.full((4, 1), 12))
    with pytest.raises(UserError, match=r"expected float images \[B, 3, 16, 16\]"):
        r.tokenizer.encode(r.images[:, :1])


def test_shorthands():
    base = tt.SamplingConfig(guidance=9, top_k=5, unguided="nt2:0.7:0.9")
    two = base.with_setting("sc:0.7:3.75:0.2").options()
    assert (two["prologue_guidance"].scales(2), two["guidance"]) == ([0.7, 0.7], tt.Guidance(3.75, "cosine", 0.2))
    assert base.with_setting("oc:10:1.5").options()["guidance"].scales(2) == pytest.approx([1, 3.50193], abs=1e-4)
    plain = base.with_setting("unguided")
    assert (plain.guidance, plain.prologue_temperature, plain.temperature, plain.top_k) == (1, 0.7, 0.9, 5)
    with pytest.raises(UserError, match="oc:guidance:power"):
        base.with_setting("oc:1")


def test_hinge_and_lecam_by_hand():
    adversary = Adversary(DiscriminatorConfig(dim=2, layers=1, loss="hinge", generator_loss="hinge", r1=0.5), (1, 8, 8))
    adversary.discriminator.main = torch.nn.Identity()
    real, fake = torch.tensor([[0.5], [2.0]]), torch.tensor([[-3.0], [1.0]])
    found = adversary.discriminator_loss(real, fake, with_r1=True)
    m_real, m_fake = 0.001 * 1.25, 0.001 * -1
    assert found.adversarial.item() == (0.25 + 1) / 2 and found.r1.item() == 0.25
    assert found.lecam.item() == pytest.approx(((0.5 - m_fake) ** 2 + (2 - m_fake) ** 2 + (m_real + 3) ** 2) / 2)
    assert adversary.generator_loss(fake).item() == 1


def test_the_adaptive_weight_is_the_capped_ratio_of_gradients():
    w = torch.ones(4, requires_grad=True)
    assert adaptive_weight((3 * w).sum(), w.sum(), w).item() == pytest.approx(6 / (2 + 1e-4))
    assert adaptive_weight((3 * w).sum(), (0 * w).sum(), w).item() == 1e4


@pytest.mark.slow
@pytest.mark.parametrize("second", ["convnext", "timm/test_resnet.r160_in1k"])
def test_perceptual_networks_are_frozen_and_weighted(second):
    loss = PerceptualLoss(LossConfig(perceptual_network=f"vgg+{second}"), (1, 16, 16), pretrained=False)
    fake, real = torch.rand(1, 1, 16, 16, requires_grad=True), torch.rand(1, 1, 16, 16)
    value, rgb = loss(fake, real), [x.detach().expand(-1, 3, -1, -1) for x in (fake, real)]
    lpips, classifier = (part.network for part in loss.networks)
    side = loss.networks[1].size
    resized = [F.interpolate((x + 1) / 2, side, mode="bilinear", antialias=True) for x in rgb]
    logits = [classifier((x - loss.networks[1].mean) / loss.networks[1].std) for x in resized]
    torch.testing.assert_close(value, lpips(*rgb).mean() + 0.1 * F.mse_loss(*logits))
    assert torch.autograd.grad(value, fake)[0].any() and not any(p.requires_grad for p in loss.parameters())


@pytest.mark.slow
def test_lpips_is_the_librarys(monkeypatch):
    lpips, load = pytest.importorskip("lpips"), torch.load
    torch.manual_seed(0)
    ours = PerceptualLoss(LossConfig(), (3, 16, 16), pretrained=False).networks[0].network
    monkeypatch.setattr(torch, "load", partial(load, weights_only=False))  # The installed package's own file.
    torch.manual_seed(0)
    with pytest.warns(UserWarning):
        theirs = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def weights(model):
    return sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("preset", PRESETS.describe())
def test_every_preset_builds_and_runs_with_no_stray_cpu_tensor(preset):
    first, second = tt.train_config(preset), tt.prior_config(preset)
    size = first.data.image_size
    with torch.device("meta"):
        tokenizer = tt.Tokenizer(first.model, (3, size, size), 1000)
        prior = tt.Prior(second.model, tokenizer.layout, 1000)
    published = {"prologue-b-b": 115.5, "prologue-b-l": 348.2, "prologue-b-xl": 693.5}
    if preset in published:
        assert round(weights(prior) / 1e6, 1) == published[preset]
    assert second.sampling.with_setting("unguided").guidance == 1
    if first.model.encoder.layers < 12:
        output = tokenizer(torch.empty(2, 3, size, size, device="meta"))
        assert prior.loss(output.tokens, None, output.prologue_one_hot).is_meta
        assert prior.sample(output.tokens[:, 0], prefix=output.tokens[:, :-2], **second.sampling.options()).is_meta


@pytest.mark.parametrize(
    ("preset", "setting", "unguided"),
    [
        ("1d", "oc:19:1.75", "nt:0.85"),
        ("2d", "oc:10:1.5", "nt:0.85"),
        ("prologue-b-b", "sc:0.7:3.75:0.2", "nt2:0.7:0.9"),
        ("prologue-b-l", "sc:0.8:3.0:0.225", "nt2:0.7:0.9"),
        ("prologue-b-xl", "sc:0.8:2.75:0.25", "nt2:0.8:0.9"),
        ("prologue-l-b", "sc:0.65:2.75:0.25", "nt2:0.8:0.95"),
        ("prologue-l-l", "sc:0.7:2.5:0.25", "nt2:0.95:0.9"),
        ("prologue-l-xl", "sc:0.7:2.25:0.225", "nt2:1.0:0.9"),
        ("prologue-post", "sc:0.6:3.75:0.25", "nt2:0.8:0.8"),
        ("prologue-onestage", "sc:0.8:3.75:0.25", "nt2:0.8:0.8"),
    ],
)
def test_published_sampling_settings(preset, setting, unguided):
    sampling = (tt.train_config if "onestage" in preset else tt.prior_config)(preset).sampling
    assert sampling.with_setting(setting) == sampling and sampling.unguided == unguided
