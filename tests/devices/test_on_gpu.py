import math

import pytest
import torch

from tests.devices.cases import CASES
from tests.devices.test_graphs import sample, small_prior
from tools.bench.trainers import ready, stepper

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_a_step_does_not_wait_for_the_gpu(case, precision):
    name, overrides = CASES[case]
    with ready(name, "tiny", overrides | {"run.device": "cuda", "run.precision": precision}) as trainer:
        step = stepper(trainer)
        step(), step()
        if name == "agent":
            trainer.pace.due = 3  # So that no environment step falls between the updates.
        torch.cuda.set_sync_debug_mode("error")
        try:
            values = [*step().values(), *step().values()]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(math.isfinite(torch.as_tensor(value).item()) for value in values)


@pytest.mark.parametrize("case", CASES)
def test_a_compiled_step(case):
    name, overrides = CASES[case]
    torch.compiler.reset()
    with ready(name, "tiny", overrides | {"run.device": "cuda", "run.compile": True}) as trainer:
        assert all(math.isfinite(torch.as_tensor(value).item()) for value in stepper(trainer)().values())


def test_the_decode_as_a_cuda_graph():
    prior = small_prior().cuda()
    assert torch.equal(sample(prior, 2, cuda_graph=True), sample(prior, 2, cuda_graph=False))


@pytest.mark.parametrize(("precision", "rel"), [("fp32", 1e-3), ("bf16", 0.1)])
def test_the_loops_of_the_world_model_as_cuda_graphs(precision, rel):
    losses = []
    for graphs in (False, True):
        keys = {"run.device": "cuda", "run.precision": precision, "cuda_graph": graphs}
        with ready("agent", "tiny", keys) as trainer:
            step = stepper(trainer)
            losses.append([step()["loss/total"].item() for _ in range(4)])
    assert len(trainer.agent.rssm.graphs._recordings) == 3
    assert losses[1] == pytest.approx(losses[0], rel=rel)
