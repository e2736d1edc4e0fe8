import pytest
import torch

import tokenizer_train as tt
from tests.devices.stand_ins import taped_graphs
from tools.bench.trainers import ready, stepper
from trainkeel.torch.kernels import Graphs


def small_prior():
    torch.manual_seed(0)
    config = tt.PriorConfig(layers=2, dim=16, heads=2, condition="label")
    prior = tt.Prior(config, tt.TokenLayout(9, 32, 3, 8), num_classes=4).eval()
    for weight in prior.parameters():
        weight.detach().normal_(std=0.3)
    return prior


def sample(prior, known, cuda_graph):
    options = {"guidance": tt.Guidance(3.0, "linear"), "prefix": torch.ones(4, known, dtype=torch.long)}
    return prior.sample(torch.arange(4), **options, generator=torch.Generator().manual_seed(0), cuda_graph=cuda_graph)


@pytest.mark.parametrize("known", [0, 5])
def test_the_replayed_decode_draws_the_same_tokens(known):
    prior = small_prior()
    with taped_graphs() as tapes:
        assert torch.equal(sample(prior, known, cuda_graph=True), sample(prior, known, cuda_graph=False))
    assert len(tapes) == 1


@pytest.mark.parametrize(
    ("keys", "loops", "rel"),
    [({}, 3, 0), ({"env.id": "Pendulum-v1", "model.dyn_layers": 2}, 1, 0), ({"run.precision": "bf16"}, 3, 0.1)],
)
def test_an_agent_learns_the_same_from_replayed_loops(keys, loops, rel):
    losses = []
    for graphs in (None, Graphs()):
        with taped_graphs() as tapes, ready("agent", "tiny", keys) as trainer:
            trainer.agent.rssm.graphs, step = graphs, stepper(trainer)
            losses.append([step()["loss/total"].item() for _ in range(4)])
    assert len(tapes) == loops
    assert losses[1] == pytest.approx(losses[0], rel=rel)
