"""The counter behind docs/memory.md, beside closed forms for a small MLP."""

import pytest
import torch
from torch import nn

from tools.bench.memory_count import Case, saved_for_backward, without_data
from trainkeel.torch import Updater

B, D, H, BLOCKS = 5, 8, 32, 3


@pytest.mark.parametrize(("mixed", "checkpointed"), [(False, False), (True, False), (False, True)])
def test_the_count_of_an_mlp_is_its_closed_form(mixed, checkpointed):
    with without_data():
        blocks = [nn.Sequential(nn.Linear(D, H, False), nn.ReLU(), nn.Linear(H, D, False)) for _ in range(BLOCKS)]
        updater = Updater("mlp", model := nn.Sequential(*blocks), ema_half_life=10)
        updater.optimizers["adamw"] = torch.optim.AdamW(model.parameters())

        def passes(count):
            for _ in range(2):  # The first backward pass frees what it used.
                x = torch.zeros(count, D, requires_grad=True).clone()
                with torch.autocast("cpu", torch.bfloat16, mixed):
                    for block in blocks:
                        x = torch.utils.checkpoint.checkpoint(block, x) if checkpointed else block(x)
                updater.backward(x.sum())

        case = Case([model, updater.best], [updater], passes, B, sharded=list(model.parameters()))
        saved = saved_for_backward(lambda: passes(B), case.weights)
        whole, sharded = case.state_bytes(), case.state_bytes(4)

    weights = BLOCKS * 2 * D * H
    assert whole == 4 * weights * 5  # Weights, gradients, two moments and the average.
    assert sharded == 4 * weights * (4 / 4 + 1)
    # A block saves its input, and the ReLU's output, which the second layer shares.
    assert saved.activations == (2 if mixed else 4) * B * (BLOCKS * D + (1 if checkpointed else BLOCKS) * H)
    assert saved.weight_copies == (2 * weights if mixed else 0)
