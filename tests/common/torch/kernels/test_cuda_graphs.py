import copy

import torch

from tests.devices.stand_ins import taped_graphs
from trainkeel.torch.kernels import Graphs


def test_a_recording_serves_new_values_and_is_renewed_for_new_shapes_or_moved_weights():
    layer, graphs = torch.nn.Linear(3, 2), Graphs()

    def check(rows):
        x = torch.randn(rows, 3)
        (y,) = graphs.run("layer", lambda x: [layer(x)], x, reads=layer.parameters())
        torch.testing.assert_close(y, layer(x).detach())
        return y

    with taped_graphs() as tapes:
        with torch.inference_mode():
            kept = (first := check(4)).clone()
        layer.weight.detach().mul_(2)
        check(4)
        assert len(tapes) == 1 and torch.equal(first, kept)
        check(5)
        layer.weight.data = layer.weight.data + 1
        check(5)
        assert len(tapes) == 3
        assert not copy.deepcopy(graphs)._recordings


def test_nothing_is_recorded_with_fast_paths_turned_off(monkeypatch):
    monkeypatch.setenv("TRAINKEEL_FAST_PATHS", "0")
    with taped_graphs() as tapes:
        (y,) = Graphs().run("double", lambda x: [2 * x], torch.ones(()))
    assert y == 2 and not tapes
