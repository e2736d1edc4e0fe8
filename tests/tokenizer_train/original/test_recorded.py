"""Our networks against what the original's computed from the same weights."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tokenizer_train as tt
from tests.tokenizer_train.recordings import DATA, NAMES, Recording
from tokenizer_train.original.checkpoints import original_parts
from tokenizer_train.training.gan import Adversary

every_recording = pytest.mark.parametrize("name", NAMES)


def options(settings):
    return {key: tt.Guidance(**value) if isinstance(value, dict) else value for key, value in settings.items()}


@every_recording
def test_outputs(name):
    r = Recording(name)
    output = r.tokenizer(r.images, r.labels)
    assert torch.equal(output.tokens, r.tokens) and torch.equal(r.tokenizer.encode(r.images, r.labels), r.tokens)
    assert r.matches("reconstruction", output.reconstruction) and r.matches("quantizer_loss", output.quantizer_loss)
    assert r.matches("reconstruction", r.tokenizer.decode(r.tokens, r.labels))
    assert r.matches("logits", r.prior(r.tokens, r.labels)) and r.matches(
        "prior_loss", r.prior.loss(r.tokens, r.labels)
    )


@pytest.mark.parametrize("name", [name for name in NAMES if name != "post"])
def test_gradients(name):
    r = Recording(name)
    images = r.images.clone().requires_grad_()
    output = r.tokenizer(images, r.labels)
    losses = {
        "grad_reconstruction": output.reconstruction.square().mean(),
        "grad_quantizer_loss": output.quantizer_loss,
    }
    losses["grad_prior_loss"] = r.prior.loss(output.tokens, r.labels, output.prologue_one_hot)
    recorded = [key for key in r.want if key.startswith("grad_")]
    assert recorded
    for key in recorded:
        assert r.matches(key, torch.autograd.grad(losses[key], images, retain_graph=True)[0], 1e-3), key


@every_recording
def test_greedy_sampling_under_each_guidance(name):
    r = Recording(name)
    for key, settings in r.case["greedy"].items():
        tokens = r.prior.sample(r.want["sample_labels"], prefix=r.want.get(f"{key}.prefix"), **options(settings))
        assert torch.equal(tokens, r.want[f"{key}.tokens"]), key


@every_recording
def test_drawn_tokens_have_the_recorded_probabilities(name):
    r, n = Recording(name), 1500
    for key, settings in r.case["drawn"].items():
        prefix = r.want.get(f"{key}.prefix", r.tokens[:1, :0]).expand(n, -1)
        noise = torch.Generator().manual_seed(1)
        tokens = r.prior.sample(
            r.want["sample_labels"][:1].expand(n), prefix=prefix, generator=noise, **options(settings)
        )
        p = r.want[f"{key}.probabilities"]
        share = tokens[:, prefix.shape[1]].bincount(minlength=len(p)) / n
        assert ((share - p).abs() <= 4.5 * (p * (1 - p) / n).sqrt() + 2 / n).all() and not share[p == 0].any(), key


def test_gan_terms():
    r = Recording("prologue")
    config = tt.train_config(config=r.folder / "config.yaml").discriminator
    adversary, fake = Adversary(config, r.tokenizer.shape), r.want["reconstruction"]
    adversary.load_state_dict(original_parts(r.folder / "tokenizer")[0]["discriminator"])
    assert r.matches("gan.generator_loss", adversary.generator_loss(fake))
    found = adversary.discriminator_loss(r.images, fake, with_r1=True)
    assert r.matches("gan.discriminator_loss", found.total) and r.matches("gan.real_logits", found.real_logits)
    assert r.matches("gan.adversarial", found.adversarial) and r.matches("gan.r1", found.r1)
    assert r.matches("gan.lecam", config.lecam * found.lecam)


def test_token_files_entropies_and_distances():
    want = {key: x.numpy() for key, x in load_file(DATA / "metrics.safetensors").items()}
    for name in ("eval_pretoken_centercrop", "train_pretoken_tencrop"):
        np.testing.assert_equal(
            tt.read_tokens(DATA / f"{name}.npz", 20), (want[f"{name}.tokens"], want[f"{name}.labels"])
        )
    bits, contexts = tt.conditional_entropy(want["entropy.tokens"])
    assert bits == pytest.approx(want["entropy.bits"]) and list(contexts) == list(want["entropy.contexts"])
    for name in ("full", "singular"):
        moments = (want[f"{name}.{key}"] for key in ("mean1", "cov1", "mean2", "cov2"))
        assert tt.frechet_distance(*moments) == pytest.approx(want[f"{name}.distance"], rel=1e-5)
