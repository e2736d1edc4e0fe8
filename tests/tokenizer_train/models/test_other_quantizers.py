import itertools

import numpy as np
import pytest
import torch
from vector_quantize_pytorch import FSQ, LFQ, ResidualVQ

import tokenizer_train as tt
from tokenizer_train.models.other_quantizers import SHARPNESS, BinaryQuantizer, FiniteScalarQuantizer, ResidualQuantizer
from trainkeel import open_checkpoint
from trainkeel.errors import UserError


def latents(width):
    return 1.5 * torch.randn(3, 50, width, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("levels", "groups"), [([8, 5, 5, 5], 1), ([4, 3], 2)])
def test_fsq_has_the_ids_and_codes_of_vector_quantize_pytorch(levels, groups):
    x = latents(groups * len(levels))
    ours = FiniteScalarQuantizer(4, levels, groups)
    found, (codes, ids) = ours.quantize(x), FSQ(levels, num_codebooks=groups)(x)
    assert torch.equal(found.ids, ids.flatten(1).long())
    torch.testing.assert_close(found.codes, codes)
    assert torch.equal(ours.lookup(found.ids), found.codes)


@pytest.mark.parametrize("groups", [1, 2])
def test_bsq_has_the_ids_and_codes_of_vector_quantize_pytorch(groups):
    x = latents(groups * 5)
    found = BinaryQuantizer(4, 5, groups).quantize(x)
    codes, ids, _ = LFQ(dim=groups * 5, codebook_size=32, num_codebooks=groups, spherical=True).eval()(x)
    assert torch.equal(found.ids, ids.flatten(1).long())
    torch.testing.assert_close(found.codes, codes)


def test_bsqs_loss_is_the_gap_between_two_entropies_over_all_codes():
    x = 0.1 * latents(5) + 0.05
    signs = torch.tensor(list(itertools.product([-1.0, 1.0], repeat=5)))
    logits = SHARPNESS * 5**0.5 / 2 * torch.nn.functional.normalize(x, dim=-1).flatten(0, 1) @ signs.T
    each = torch.distributions.Categorical(logits=logits)
    gap = each.entropy().mean() - torch.distributions.Categorical(each.probs.mean(0)).entropy()
    torch.testing.assert_close(BinaryQuantizer(4, 5, entropy_weight=1).quantize(x).loss, gap / 5)


def test_residual_has_the_ids_and_codes_of_vector_quantize_pytorch():
    torch.manual_seed(0)
    ours, peer = ResidualQuantizer(4, 6, 16, depth=3), ResidualVQ(dim=6, codebook_size=16, num_quantizers=3).eval()
    for layer, codebook in zip(peer.layers, ours.embedding.weight.detach().split(16), strict=True):
        layer.codebook = codebook
    found, (codes, ids, _) = ours.quantize(latents(6)), peer(latents(6))
    assert torch.equal(found.ids, ids.flatten(1))
    torch.testing.assert_close(found.codes, codes)


class Peer(FSQ):
    """A user's quantizer."""

    def __init__(self, dim, codebook_size):
        super().__init__([4, codebook_size // 4], dim=dim)

    def lookup(self, ids):
        return self.indices_to_codes(ids)


CASES = {
    "fsq": ["model.quantizer=fsq", "model.codebook_size=30", "model.levels=[5,3,2]", "model.network=convolution"],
    "bsq": ["model.quantizer=bsq", "model.codebook_size=8", "model.codes_per_patch=2", "model.variant=1d"],
    "residual": ["model.quantizer=residual", "model.codes_per_patch=2", "restart.every=2"],
    "own": [f"model.quantizer={__name__}:Peer", "model.codebook_size=16"],
}


@pytest.mark.parametrize("case", CASES)
def test_each_resumes_and_works_through_tokens_the_prior_and_sampling(case, tmp_path):
    def train(name, steps):
        tt.train(
            tmp_path / name,
            preset="tiny",
            overrides=[*CASES[case], f"run.steps={steps}", "schedule_steps=6", "eval.shown=0"],
        )
        return open_checkpoint(tmp_path / name, "last").read("tokenizer")

    train("run", 3)
    torch.testing.assert_close(train("run", 6), train("straight", 6), rtol=0, atol=0)
    run, allow = tmp_path / "run", {"allow_code": case == "own"}
    images = np.random.default_rng(0).integers(256, size=(6, 28, 28), dtype=np.uint8)
    tt.tokenize(run, tmp_path / "tokens.npz", source=images, **allow)
    tt.decode(run, tmp_path / "decoded.npz", source=tmp_path / "tokens.npz", **allow)
    expected = tt.reconstruct(run, source=images, **allow)["images"]
    np.testing.assert_allclose(np.load(tmp_path / "decoded.npz")["arr_0"], expected, atol=1)
    tt.train_prior(run, tmp_path / "prior", overrides=["run.steps=2", "eval.shown=0"], **allow)
    assert tt.sample(tmp_path / "prior", 3, **allow)["images"].shape == (3, *expected.shape[1:])
    if case == "own":
        with pytest.raises(UserError, match=r"needs to import model\.quantizer="):
            tt.load_model(run)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model.quantizer=lfq"], "expected vq, fsq, bsq, residual or module:factory"),
        (["model.quantizer=bsq", "model.codebook_size=100"], "needs a power of two"),
        (["model.quantizer=fsq", "model.levels=[8,5,5,5]"], "set model.codebook_size=1000"),
        (["model.codes_per_patch=2"], "vq has one"),
        (["model.quantizer=fsq", "restart.every=5"], "restart.every has no effect with model.quantizer=fsq"),
        (["model.network=convolution", "model.variant=1d"], "needs the variant 2d"),
    ],
)
def test_bad_keys_are_named(keys, message):
    with pytest.raises(UserError, match=message):
        tt.train_config(overrides=keys)


@pytest.mark.parametrize("levels", [[2, 2, 2, 2], [4, 2, 2]])
def test_a_new_fsq_uses_both_of_two_levels(levels):
    torch.manual_seed(0)
    quantizer = FiniteScalarQuantizer(32, levels)
    result = quantizer(torch.randn(1, 4096, 32))
    assert len(result.ids.unique()) == 16
    assert torch.equal(quantizer.lookup(result.ids), result.codes)
