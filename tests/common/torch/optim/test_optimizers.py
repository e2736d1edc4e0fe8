import copy

import pytest
import torch
from torch import nn

from trainkeel.torch import Muon
from trainkeel.torch.optim import make_optimizer, set_learning_rate


def test_muon_follows_torchs():
    torch.manual_seed(0)
    ours = nn.ParameterList(torch.zeros(shape) for shape in [(8, 16), (8, 16), (24, 8)])
    theirs = copy.deepcopy(ours)
    optimizers = Muon(ours, 0.1, 0.1), torch.optim.Muon(theirs, 0.1, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() < 0.03 * b.norm()  # torch's iterates in bfloat16.


@pytest.mark.parametrize(
    ("name", "kind"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW), ("adamax", torch.optim.Adamax)]
)
def test_a_named_optimizer_follows_torchs_default_implementation(name, kind):
    ours, theirs = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
    settings = {"betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.2}
    optimizers = make_optimizer(name, [ours], **settings), kind([theirs], lr=0.1, **settings)
    set_learning_rate(optimizers[:1], 0.1)
    for step in range(3):
        ours.grad, theirs.grad = torch.arange(3.0) + step, torch.arange(3.0) + step
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
