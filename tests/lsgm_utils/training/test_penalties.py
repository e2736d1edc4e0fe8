"""The regularisers, compared with exact singular values."""

import torch
from torch import nn
from torch.testing import assert_close

from lsgm_utils.models.convolution import NormalisedConv
from lsgm_utils.training.penalties import SpectralPenalty, gain_penalty, norm_gains


def test_penalties_are_the_top_singular_values_and_gains():
    torch.manual_seed(0)
    convs = [NormalisedConv(2, 5, 3, gain=3), nn.Conv2d(2, 5, 3), nn.Conv2d(4, 4, 1)]
    model = nn.Sequential(*convs, nn.GroupNorm(1, 2), nn.BatchNorm2d(3), nn.Linear(2, 2))
    model[3].weight.data, model[4].weight.data = torch.tensor([0.5, -2.0]), torch.tensor([1.0, 3.0, 0.0])
    kernels = [convs[0].kernel(), convs[1].weight, convs[2].weight]
    exact, penalty = sum(torch.linalg.svdvals(k.flatten(1))[0] for k in kernels), SpectralPenalty(model)
    penalty(first=True)
    assert_close(found := penalty(), exact, rtol=1e-3, atol=0)
    assert_close(*(torch.autograd.grad(x, convs[2].weight) for x in (found, exact)), atol=1e-2, rtol=0)
    assert gain_penalty(norm_gains(model)) == 5
