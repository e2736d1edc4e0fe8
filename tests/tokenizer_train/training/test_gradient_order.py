"""Ranks can only exchange a bucket of gradients early if none of them comes late."""

import pytest
import torch

from tokenizer_train import Prior, PriorConfig, TokenLayout
from tokenizer_train.training.updater import modulation_parameters


@pytest.mark.parametrize("condition", ["label", "none"])
def test_apart_from_gains_and_gates_gradients_arrive_from_the_last_layer_to_the_first(condition):
    prior = Prior(PriorConfig(layers=3, dim=16, heads=1, condition=condition), TokenLayout(4, 8), num_classes=2)
    layers = [*prior.ar_model.blocks, prior.ar_model.out_norm]
    late, arrived = set(modulation_parameters(prior)), []
    for number, layer in enumerate(layers):
        for p in set(layer.parameters()) - late:
            p.register_hook(lambda _, number=number: arrived.append(number))
    prior.loss(torch.zeros(2, 4, dtype=torch.int64), torch.tensor([0, 1])).backward()
    assert set(arrived) >= {0, 1, 2} and arrived == sorted(arrived, reverse=True)
