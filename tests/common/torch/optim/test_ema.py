import pytest
from torch import nn

from trainkeel.torch import EMA


def test_the_average_halves_in_a_half_life_and_has_no_counter_to_lose():
    model = nn.BatchNorm1d(1)
    ema = EMA(model, half_life=4)
    model.weight.data.fill_(3)
    model.running_mean.fill_(7)
    for count in range(101, 105):
        ema.update(count)
    assert ema.average.weight.item() == pytest.approx(2) and ema.average.running_mean.item() == 7
    ema.update(1)
    assert ema.average.weight.item() == pytest.approx(3, abs=1e-2)
