import torch
from torch import nn

from trainkeel.torch import gradient_norms


def test_gradient_norms():
    model = nn.Linear(2, 1)
    model.weight.grad = torch.tensor([[3.0, 4.0]])
    assert gradient_norms(model) == {"weight": 5}
