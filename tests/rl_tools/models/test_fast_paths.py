"""Each fast path gives what its plain form gives, and none of them hides a change to the model."""

import importlib.util
import inspect
import sys

import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.testing import assert_close

import rl_tools
from rl_tools.models import agent as agent_module
from rl_tools.models import behaviour, convolutions, layers
from rl_tools.models import rssm as rssm_module
from rl_tools.models.config import ModelConfig, TwoHotConfig
from rl_tools.models.fast import guard, posterior
from rl_tools.models.heads import TwoHotHead
from rl_tools.models.rssm import RSSM
from tests.rl_tools.models.test_models import assert_same_function, random_batch, tiny_agent


@pytest.fixture(autouse=True)
def _seeded_with_fast_paths(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.delenv("TRAINKEEL_FAST_PATHS", raising=False)
    guard._warn_once.cache_clear()


def plainly(function):
    """Return a function that calls `function` with all fast paths turned off."""

    def call():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRAINKEEL_FAST_PATHS", "0")
            return function()

    return call


def test_the_checksum_is_that_of_the_present_model():
    advice = f"if the other tests of this file pass with it, set SOURCE_CHECKSUM = {guard.source_checksum()}"
    assert guard.source_checksum() == guard.SOURCE_CHECKSUM, advice


@pytest.mark.parametrize("unimix", [0, 0.1])
def test_the_posterior_loop(unimix):
    rssm = RSSM(ModelConfig(deter=12, hidden=5, stoch=2, discrete=3, blocks=2, unimix=unimix), 4, 2).double()
    weights = [p for name, p in rssm.named_parameters() if not name.startswith("prior")]
    for weight in weights:
        weight.detach().normal_(std=0.7)
    shapes = (7, 6, 4), (7, 6, 2), (7, 2, 3), (7, 12)
    embedding, action, *start = inputs = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    first = torch.rand(7, 6) < 0.2

    def observe(loop):
        latent, logits = rssm.observe(embedding, action, first, start, rl_tools.TorchNoise(0), loop)
        return torch.cat([x.flatten(2) for x in (*latent, logits)], -1)

    def fast_loop(*args):
        return posterior.posterior_loop(rssm, *args)

    assert_same_function(lambda: observe(fast_loop), lambda: observe(None), *inputs, *weights)


@pytest.mark.parametrize("actions", [spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3])])
def test_the_rollout(actions, monkeypatch):
    agent = rl_tools.Agent(rl_tools.train_config("tiny"), spaces.Box(-1, 1, (3,)), actions)
    for weight in agent.parameters():
        weight.detach().normal_(std=0.7)
    start, found = torch.randn(7, agent.config.model.features), []
    for is_fast in (True, False):
        monkeypatch.setattr(behaviour, "can_replace", lambda *networks, answer=is_fast: answer)
        found.append(agent.behaviour.imagine(agent.rssm, start, 4, rl_tools.TorchNoise(0)))
    assert_close(*found, atol=1e-4, rtol=1e-4)


def test_the_norm():
    layer, x = layers.NormAct(7), (torch.randn(3, 5, 7) + 2).transpose(0, 1).requires_grad_()
    layer.gain.detach().normal_()
    assert_same_function(lambda: layer(x), plainly(lambda: layer(x)), x, layer.gain)


def test_the_two_hot_loss():
    head = TwoHotHead(ModelConfig(size="1M"), TwoHotConfig(bins=9, limit=3))
    logits, target = torch.randn(5, 4, 9, requires_grad=True), 10 * torch.randn(5, 4)

    def loss():
        return head.loss(logits, target, target + 0.1)

    assert_same_function(loss, plainly(loss), logits)


@pytest.mark.parametrize("kernel", [1, 3, 5, 7])
def test_upsampling(kernel):
    layer, x = convolutions.Up(2, 3, kernel), torch.randn(2, 6, 4, 2, requires_grad=True)
    layer.bias.detach().normal_()
    assert_same_function(lambda: layer(x), plainly(lambda: layer(x)), x, *layer.parameters())


def test_encoding_in_slices(monkeypatch):
    encoder, x = convolutions.ImageEncoder(ModelConfig(depth=2), (16, 16, 1)), torch.randn(40, 16, 16, 1)
    monkeypatch.setattr(convolutions, "SLICE_ENTRIES", 1)
    assert_close(encoder(x), plainly(lambda: encoder(x))())


def update(change=lambda agent: None):
    """Return the losses and the gradient norm of one update of a new agent, after applying `change` to it."""
    torch.manual_seed(0)
    agent, batch = tiny_agent(), random_batch()
    for weight in agent.parameters():
        weight.detach().normal_(std=0.3)
    change(agent)
    learner = rl_tools.Learner(agent)
    return learner.update(batch, noise=rl_tools.TorchNoise(0)) | learner.statistics


def test_an_unchanged_agent_takes_both_fast_loops_unless_they_are_switched_off(monkeypatch, caplog):
    plain = plainly(update)()
    monkeypatch.setattr(behaviour, "plain_rollout", None)
    monkeypatch.setattr(agent_module.RSSM, "posterior_loop", None)  # The guard only compares callables.
    monkeypatch.setattr(guard, "SOURCE_CHECKSUM", guard.source_checksum())
    assert_close(update(), plain, atol=1e-4, rtol=1e-4)
    assert "plain loops" not in caplog.text
    with pytest.raises(TypeError):
        plainly(update)()


def halved(step):
    """Wrap a step of the RSSM so that it halves h."""

    def changed(*args):
        z, h, *rest = step(*args)
        return z, h / 2, *rest

    return changed


def assert_takes_effect(before, change, caplog):
    after = update(change)
    assert abs(after["total"] - before["total"]) > 1e-4
    assert_close(after, plainly(lambda: update(change))(), atol=1e-4, rtol=1e-4)
    assert caplog.text.count("plain loops") == 1


@pytest.mark.parametrize("step", ["observe_step", "imagine_step"])
@pytest.mark.parametrize("where", ["subclass", "class", "instance"])
def test_an_overridden_step_takes_effect(step, where, monkeypatch, caplog):
    before, changed = update(), halved(getattr(RSSM, step))

    def change(agent):
        if where == "subclass":
            agent.rssm.__class__ = type("Mine", (RSSM,), {step: changed})
        elif where == "class":
            monkeypatch.setattr(RSSM, step, changed)
        else:
            setattr(agent.rssm, step, halved(getattr(agent.rssm, step)))

    assert_takes_effect(before, change, caplog)


@pytest.mark.parametrize(
    "change",
    [
        lambda agent: agent.rssm.from_deter.register_forward_hook(lambda module, inputs, output: 3 * output),
        lambda agent: agent.rssm.prior.mlp.append(nn.Softmax(-1)),
        lambda agent: agent.behaviour.actor.mlp.append(nn.Softmax(-1)),
    ],
    ids=["hook", "prior", "actor"],
)
def test_a_changed_layer_takes_effect(change, caplog):
    assert_takes_effect(update(), change, caplog)


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Give a class the methods that it would have if a piece of its source file were replaced."""

    def apply(module, name, old, new):
        source, path = inspect.getsource(module), tmp_path / "edited.py"
        assert old in source
        path.write_text(source.replace(old, new), "utf-8")
        spec = importlib.util.spec_from_file_location("edited", path)
        edited = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "edited", edited)
        spec.loader.exec_module(edited)
        for key, method in vars(getattr(edited, name)).items():
            if inspect.isfunction(method) and key != "__init__":
                monkeypatch.setattr(getattr(module, name), key, method)

    return apply


@pytest.mark.parametrize(
    "replacement",
    [
        (rssm_module, "RSSM", "torch.cat([h, embedding], -1)", "torch.cat([h, -embedding], -1)"),
        (rssm_module, "RSSM", "candidate).tanh()", "candidate).sigmoid()"),
        (layers, "NormAct", "F.silu(", "F.relu("),
    ],
    ids=["observe_step", "gru", "activation"],
)
def test_an_edit_to_the_source_takes_effect(edit, replacement, caplog):
    before = update()
    edit(*replacement)
    assert_takes_effect(before, lambda agent: None, caplog)


def test_an_edited_comment_or_docstring_keeps_the_fast_loops(edit):
    edit(rssm_module, "RSSM", 'under the posterior, given an embedding [N, E]."""', 'so."""\n        # A note.')
    assert guard.can_replace(tiny_agent().rssm)
