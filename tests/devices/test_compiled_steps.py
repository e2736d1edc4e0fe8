from functools import partial

import pytest
import torch

from tests.devices.cases import CASES
from tools.bench.trainers import ready, stepper

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", CASES)
def test_compiling_breaks_no_graph_and_keeps_the_losses(case, monkeypatch):
    name, overrides = CASES[case]
    if name == "prior":  # The compiler gets torch's dropout, which draws other numbers.
        overrides = {"model.condition": "label"}
    graphs, found = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    for compile in (False, True):
        with ready(name, "tiny", overrides | {"run.compile": compile}) as trainer:
            found.append({key: torch.as_tensor(x).item() for key, x in stepper(trainer)().items()})
    assert graphs
    assert found[1] == pytest.approx(found[0], rel=1e-3, abs=1e-5)
