"""The layers, losses and sizes of an agent, compared with independent formulas where there are any."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch.testing import assert_close

import rl_tools
from rl_tools.config import PRESETS
from rl_tools.evaluation.open_loop import OBSERVED, predict_open_loop
from rl_tools.models import convolutions
from rl_tools.models.config import ModelConfig
from rl_tools.models.layers import BlockLinear, NormAct
from rl_tools.models.noise import sample_one_hot
from rl_tools.models.representation import barlow
from trainkeel import RunConfig
from trainkeel.torch import Runtime

PIXELS = spaces.Box(0, 255, (64, 64, 3), np.uint8)
KINDS = ["dreamer", "r2dreamer", "infonce", "dreamerpro"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_same_function(ours, plain, *inputs):
    outputs = ours(), plain()
    weights = torch.randn_like(outputs[1])
    assert_close(*([y, *torch.autograd.grad(y, inputs, weights)] for y in outputs), rtol=1e-4, atol=1e-4)


def tiny_agent(*overrides):
    space = spaces.Dict({"image": spaces.Box(0, 255, (16, 16, 3), np.uint8), "x": spaces.Box(-1, 1, (2,))})
    config = rl_tools.train_config("tiny", overrides=overrides)
    return rl_tools.Agent(config, space, spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(2)]))


def random_batch(steps=4):
    flags = {name: torch.zeros(2, steps, dtype=torch.bool) for name in ("is_first", "is_last", "is_terminal")}
    floats = {"x": torch.randn(2, steps, 2), "action": torch.randn(2, steps, 3), "reward": torch.randn(2, steps)}
    return {"image": torch.randint(256, (2, steps, 16, 16, 3)).byte(), **floats, **flags}


def test_norm():
    layer, x = NormAct(7), (torch.randn(3, 5, 7) + 2).transpose(0, 1).requires_grad_()
    layer.gain.detach().normal_()
    assert_same_function(lambda: layer(x), lambda: F.silu(F.rms_norm(x, [7], layer.gain, 1e-4)), x, layer.gain)


@pytest.mark.parametrize("kernel", [1, 3, 5, 7, 9])
@pytest.mark.parametrize("channels", [3, 16])
def test_convolutions(kernel, channels):
    x = torch.randn(2, 6, 4, 2, requires_grad=True)
    down, up = convolutions.Down(2, channels, kernel), convolutions.Up(2, channels, kernel)

    def conv(layer, x):
        return F.conv2d(x, layer.weight, layer.bias, padding="same")

    for layer, plain in (
        (down, lambda: F.max_pool2d(conv(down, x.movedim(3, 1)), 2).movedim(1, 3)),
        (up, lambda: conv(up, F.interpolate(x.movedim(3, 1), scale_factor=2)).movedim(1, 3)),
    ):
        layer.bias.detach().normal_()
        assert_same_function(lambda: layer(x), plain, x, *layer.parameters())  # noqa: B023


def test_block_weights_start_by_the_fan_of_all_blocks():
    assert BlockLinear(256, 512, 4, shared=36).weight.std().item() == pytest.approx(400**-0.5, rel=0.02)


@pytest.mark.parametrize(("rows", "width"), [(20, 6), (6, 20)])
def test_barlow(rows, width):
    x, y = torch.randn(rows, width, requires_grad=True), torch.randn(rows, width)

    def plain():
        c = torch.corrcoef(torch.cat([x, y], 1).T)[:width, width:] * (rows - 1) / rows
        return ((c - torch.eye(width)).square() * torch.where(torch.eye(width) > 0, 1, 0.3)).sum()

    assert_same_function(lambda: barlow(x, y, 0.3), plain, x)


def test_draws_follow_the_mixture():
    logits = torch.tensor([2.0, 0, -9, 0, 0, 1])
    z = sample_one_hot(logits.expand(20_000, 6), rl_tools.TorchNoise(0).gumbel((3, 40_000)), 0.3)
    assert_close(z.mean(0), 0.7 * logits.view(2, 3).softmax(1).flatten() + 0.1, atol=0.01, rtol=0)


@pytest.mark.parametrize("size", ["12M", "25M", "50M", "100M", "200M", "400M"])
def test_sizes_have_about_the_weights_of_their_names(size):
    with torch.device("meta"):
        agent = rl_tools.Agent(rl_tools.AgentConfig(model=ModelConfig(size=size)), PIXELS, spaces.Discrete(18))
    assert 0.8 < sum(p.numel() for p in agent.parameters()) / int(size[:-1]) / 1e6 < 1.05


@pytest.mark.parametrize("preset", PRESETS.describe())
def test_presets_build(preset):
    space = spaces.Dict({"image": PIXELS, "position": spaces.Box(-1, 1, (3,))})
    config = rl_tools.train_config(preset)
    if config.model.kind == "control":
        space = space["position"]
    with torch.device("meta"):
        agent = rl_tools.Agent(config, space, spaces.Discrete(3), config.env.image_size)
    assert (
        agent.observations.encoded
        and config.run.steps >= (config.env.steps or 0) / config.env.action_repeat / config.actions_per_update
    )


@pytest.mark.parametrize("kind", KINDS)
def test_an_update_needs_no_value_and_makes_no_tensor_off_its_device(kind):
    agent = tiny_agent(f"model.rep_loss={kind}").to("meta")
    losses = agent.losses({name: x.to("meta") for name, x in random_batch().items()}, noise=MetaNoise())
    losses["total"].backward()
    assert all(p.grad.is_meta for p in agent.parameters() if p.requires_grad)


class MetaNoise:
    def gumbel(self, shape):
        return torch.empty(shape, device="meta")

    normal = gumbel

    def integers(self, high, shape):
        return self.gumbel(shape).long()


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_stays_near_float32(kind):
    batch, results = random_batch(), []
    for precision in ("fp32", "bf16"):
        torch.manual_seed(1)
        runtime = Runtime(RunConfig(device="cpu", precision=precision))
        learner = rl_tools.Learner(tiny_agent(f"model.rep_loss={kind}"), runtime)
        results.append(learner.update(batch, noise=rl_tools.TorchNoise(0)))
        assert learner.latent.deter.dtype == torch.float32 and learner.statistics["gradient_norm"].isfinite()
    assert 0 < abs(results[1]["total"] / results[0]["total"] - 1) < 0.1


def test_prototypes_are_frozen_at_first():
    agent = tiny_agent("model.rep_loss=dreamerpro", "loss.pro.freeze=3")
    learner, start, moved = rl_tools.Learner(agent), F.normalize(agent.pro.prototypes.detach()), []
    for _ in range(3):
        learner.update(random_batch())
        moved.append((agent.pro.prototypes - start).abs().max().item() > 1e-5)
    assert moved == [False, False, True]


def test_the_open_loop_prediction_sees_only_the_start_of_each_episode():
    agent, batch = tiny_agent(), random_batch(OBSERVED + 4)
    batch["is_first"][1, -2] = True
    other = batch | {name: x.clone() for name, x in batch.items() if name in ("x", "image")}
    other["x"][:, OBSERVED:], other["image"][:, OBSERVED:] = 50, 0
    (a, seen), (b, _) = (predict_open_loop(agent, rows, rl_tools.TorchNoise(0)) for rows in (batch, other))
    assert seen[:, OBSERVED - 1 :].tolist() == [[True, False, False, False, False], [True, False, False, True, True]]
    assert torch.equal(a["x"][0], b["x"][0]) and not torch.equal(a["x"][1, -2:], b["x"][1, -2:])


def test_size_gives_only_what_is_not_set():
    model = dataclasses.replace(ModelConfig(size="50M"), hidden=7)
    assert (model.D, model.U, model.K, model.units_of(model.actor)) == (4096, 7, 32, 512)
