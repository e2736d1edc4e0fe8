import numpy as np
import pytest
import torch
from torch import nn


class Pooled(nn.Module):
    """12 features, the mean colours of an image's quarters, and 5 logits."""

    def __init__(self):
        super().__init__()
        self.head = nn.Buffer(torch.randn(12, 5, generator=torch.Generator().manual_seed(0)) * 10)

    def forward(self, images):
        features = nn.functional.adaptive_avg_pool2d(images, 2).flatten(1)
        return features, features @ self.head


@pytest.fixture
def network():
    return Pooled()


@pytest.fixture
def a():
    return np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), np.uint8)


@pytest.fixture
def b():
    return np.random.default_rng(1).integers(20, 256, (50, 8, 8, 3), np.uint8)
