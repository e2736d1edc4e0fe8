import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_tools
from rl_tools.models.masking import choice_log_probs, likely_mask
from rl_tools.models.rssm import features
from rl_tools.spaces.actions import Actions
from rl_tools.spaces.masks import read_mask
from tests.rl_tools.worlds import Doors
from trainkeel.errors import UserError


@pytest.mark.parametrize("kind", ["dreamer", "control"])
@pytest.mark.parametrize("where", ["info", "observation"])
def test_no_masked_action_is_taken_in_training_resuming_or_evaluation(train, kind, where):
    """`Doors` raises an error if one is. A repeated action is dropped as soon as its door closes."""
    keys = f"model.kind={kind}", "env.action_repeat=2"
    train(*keys, "run.steps=10", env=lambda: Doors(where))
    run = train(*keys, "run.steps=20", env=lambda: Doors(where))
    assert (
        rl_tools.evaluate(run, env=Doors(where), overrides=["eval.greedy=false", "eval.episodes=10"])["mean_return"]
        <= 20
    )


@pytest.mark.parametrize("kind", ["dreamer", "control"])
def test_masks_are_learned_and_hold_in_imagination(train, kind):
    keys = "model.units=32", "run.steps=150", "run.save_every=0", "optimizer.lr=1e-2"
    keys += ("loss.imagined_share=0.5",) * (kind == "control")
    agent = rl_tools.load_model(train(f"model.kind={kind}", *keys, env=Doors))
    obs, info = Doors().reset()
    _, state = agent.act(obs, deterministic=True, action_mask=info["action_mask"])
    future = agent.imagine(state, [3, 2, 3], noise=rl_tools.TorchNoise(0))
    np.testing.assert_array_equal(future.mean["action_mask"].round(), [[1, 0, 1, 0], [0, 1, 0, 1], [1, 0, 1, 0]])
    if kind == "control":
        doors = torch.tensor(obs).expand(200, -1)
        returns = agent._imagined_returns(doors, doors > 0, rl_tools.TorchNoise(0))
        assert returns.action[:, [0, 2]].sum() == 0
        assert returns.last_mask.float().mean(0).round().tolist() == [1, 0, 1, 0]
    else:
        rollout = agent._rollout(features(state.latent).expand(200, -1), rl_tools.TorchNoise(0))
        assert (rollout.actions <= rollout.masks).all()
        assert rollout.actions[0, :, [1, 3]].sum(-1).mean() > 0.95


def test_looking_for_masks_costs_no_reset(train):
    with_masks, without = Doors(strict=False), Doors(strict=False)
    train(env=with_masks)
    train("env.action_masks=false", env=without, name="without")
    assert with_masks.resets == without.resets
    assert with_masks.violations == 0 < without.violations


def test_a_mask_may_also_be_observed_in_another_shape(train):
    class OneHot(Doors):
        def __init__(self):
            super().__init__("observation")
            self.observation_space["action_mask"] = spaces.MultiDiscrete([2] * 4)

    assert rl_tools.evaluate(train("run.steps=2", env=OneHot), env=OneHot)["mean_length"] == 8


def test_act_asks_for_the_mask_that_training_had(train, caplog):
    dreamer = rl_tools.load_model(train("run.steps=2", env=Doors, name="dreamer"))
    assert dreamer.act(Doors().reset()[0])[0] in range(4) and "obeys the masks that its world model" in caplog.text
    agent = rl_tools.load_model(train("run.steps=2", "model.kind=control", env=Doors))
    with pytest.raises(UserError, match="pass action_mask="):
        agent.act(Doors().reset()[0])
    masks = np.tile(np.eye(4, dtype=bool), (25, 1))
    assert (agent.act(np.zeros((100, 4), np.float32), action_mask=masks)[0] == masks.argmax(1)).all()


def test_a_mask_that_does_not_fit_is_reported_and_ignored(train, caplog):
    class Indices(Doors):
        def _observe(self):
            return super()._observe()[0], {"action_mask": np.flatnonzero(self.open)}

    train("run.steps=2", env=Indices(strict=False))
    assert "action_mask has 2 entries, but Discrete(4) has 4 discrete values, so it is ignored" in caplog.text


@pytest.mark.parametrize(
    "mask",
    [
        [1, 0, 0, 1, 1],
        (np.int8([1, 0]), np.int8([0, 1, 1])),
        [[True, False], [False, True, True]],
        np.float32([1, 0, 0, 1, 1]),
    ],
)
def test_forms_of_a_mask(mask):
    assert read_mask(mask, Actions(spaces.MultiDiscrete([2, 3]))).tolist() == [[True, False, False, True, True]]


@pytest.mark.parametrize(
    ("mask", "message"), [([0, 0, 1, 1, 1], "allows no action"), ([1, 2, 1, 1, 1], "only 0 and 1")]
)
def test_bad_masks_are_named(mask, message):
    with pytest.raises(UserError, match=message):
        read_mask(mask, Actions(spaces.MultiDiscrete([2, 3])))


def test_a_masked_choice_is_the_choice_among_the_allowed_classes():
    logits, mask = torch.tensor([[0.3, 50.0, -1.0]]), torch.tensor([[True, False, True]])
    (masked,), (smaller,) = choice_log_probs(logits, [3], 0.1, mask), choice_log_probs(logits[:, ::2], [2], 0.1, None)
    torch.testing.assert_close(masked[::2], smaller)
    assert masked[1].exp() == 0
    assert likely_mask(torch.tensor([-3.0, -1, 2, -2, 1]), [2, 3]).tolist() == [False, True, True, False, True]
