"""Comparisons with values that were recorded from the original, with Gumbel noise 0 and normal noise 0.5."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import rl_tools
from rl_tools.models.behaviour import lambda_return, update_return_range
from rl_tools.models.config import ModelConfig, OptimizerConfig, TwoHotConfig
from rl_tools.models.heads import TwoHotHead
from rl_tools.models.rssm import kl_losses
from rl_tools.spaces.trees import build_space
from rl_tools.training.laprop import LaProp, clip_adaptively
from trainkeel.io import read_json

DATA = Path(__file__).parents[2] / "data" / "rl_tools"
AGENTS = ["dreamer", "r2dreamer", "infonce", "dreamerpro", "vector"]


def group(tensors, prefix):
    return {name.removeprefix(f"{prefix}."): x for name, x in tensors.items() if name.startswith(f"{prefix}.")}


class Recording:
    def __init__(self, name):
        self.values, about = load_file(DATA / name / "io.safetensors"), read_json(DATA / name / "spaces.json")
        spaces = build_space(about["observation"]), build_space(about["action"])
        self.agent = rl_tools.load_original(DATA / name / "latest.pt", DATA / name / "config.yaml", *spaces)
        self.batch, self.start = group(self.values, "batch"), (self.values["start.stoch"], self.values["start.deter"])
        self.initial = {key: x.clone() for key, x in rl_tools.original_state_dict(self.agent).items()}

    def gumbel(self, shape):
        return torch.zeros(shape)

    def normal(self, shape):
        return torch.full(shape, 0.5)

    def integers(self, high, shape):
        return self.values["noise.offsets"].reshape(shape) % high

    def changes(self):
        return {key: x - self.initial[key] for key, x in rl_tools.original_state_dict(self.agent).items()}

    def check(self, prefix, results, tolerance, quantile=1.0):
        assert group(self.values, prefix)
        for name, want in group(self.values, prefix).items():
            got, want = torch.as_tensor(results[name]).double(), want.double()
            assert got.shape == want.shape, name
            assert (got - want).abs().quantile(quantile) <= tolerance * want.abs().max() + 2e-6, name


@pytest.fixture(params=AGENTS)
def recording(request):
    return Recording(request.param)


@pytest.mark.parametrize("mode", ["greedy", "sampled"])
def test_actions(recording, mode):
    state, taken = None, []
    for t in range(6):
        obs = {name: x[:, t] for name, x in recording.batch.items()}
        action, state = recording.agent.act(obs, state, greedy=mode == "greedy", noise=recording)
        taken.append(torch.as_tensor(action))
    recording.check(f"act.{mode}", {"action": torch.stack(taken, 1)}, 1e-4)


def test_posterior_predictions_losses_and_gradients(recording):
    agent, before = recording.agent, {name: x.clone() for name, x in recording.batch.items()}
    latent = agent.observe(recording.batch, recording.start, noise=recording)
    recording.check("out", latent._asdict() | agent.predict(latent), 1e-4)
    losses = agent.losses(recording.batch, recording.start, noise=recording)
    recording.check("loss", losses, 1e-4)
    assert not any(change.any() for change in recording.changes().values())
    losses["total"].backward()
    for weight in (weight for weight in agent.parameters() if weight.grad is not None):
        weight.detach().add_(weight.grad)
    recording.check("grad", recording.changes(), 2e-3)
    assert_close(recording.batch, before, rtol=0, atol=0)


def test_three_updates(recording):
    learner = rl_tools.Learner(recording.agent)
    for i in range(3):
        recording.check(f"update.{i}", learner.update(recording.batch, recording.start, noise=recording), 1e-3)
    # LaProp turns rounding in a zero gradient into a full step, so a few entries may differ.
    recording.check("change", recording.changes(), 0.01, quantile=0.85)


def functions(prefix):
    return group(load_file(DATA / "functions.safetensors"), prefix)


@pytest.mark.parametrize("bins", [255, 8])
def test_two_hot(bins):
    want, head = functions(f"twohot{bins}"), TwoHotHead(ModelConfig(size="1M"), TwoHotConfig(bins=bins))
    assert_close(head.bins, want["bins"])
    assert_close(-head.loss(want["logits"], want["target"][:, 0]), want["log_prob"])
    assert_close(head.mean(want["logits"].softmax(-1)), want["mean"][:, 0], rtol=1e-4, atol=1e-5)
    assert not head.predict(torch.randn(3, 640)).any()


def test_kl():
    want = functions("kl")
    logits = want["post_logit"].requires_grad_(), want["prior_logit"].requires_grad_()
    dyn, rep = kl_losses(*logits, 1.0)
    grads = torch.autograd.grad((dyn + 0.1 * rep).mean(), logits)
    assert_close([dyn, rep, *grads], [want[name] for name in ("dyn", "rep", "grad_post", "grad_prior")])


@pytest.mark.parametrize("percent", [0, 95, 100])
def test_lambda_return(percent):
    want = {name: x.transpose(0, 1) for name, x in functions("lambda").items()}
    discount, lamb = (1 - 1 / 333) * (1 - want["term"][1:]), percent / 100 * (1 - want["last"][1:])
    assert_close(lambda_return(want["reward"][1:], discount, lamb, want["boot"][1:]), want[f"return_{percent}"])


def test_return_range():
    want, running = functions("retnorm"), torch.zeros(2)
    for returns, (low, scale) in zip(want["returns"], want["offset_scale"], strict=True):
        running = update_return_range(running, returns)
        assert_close([running[0], running.diff()[0].clamp(min=1)], [low, scale])


def test_clipping():
    want = functions("agc")
    weights, grads, clipped = ([want[f"{name}{i}"] for i in range(4)] for name in ("param", "grad", "clipped"))
    clip_adaptively(weights, grads, 0.3, 1e-3)
    assert_close(grads, clipped)


def test_laprop():
    want = functions("laprop")
    optimizer = LaProp([want["param"]], OptimizerConfig())
    for grad, lr, after in zip(want["grads"], want["lr"], want["after"], strict=True):
        optimizer.config = OptimizerConfig(lr=lr.item(), warmup=0)
        optimizer.step([grad])
        assert_close(want["param"], after)
