import json
import shutil

import pytest
import torch

from tests.devices.stand_ins import taped_graphs
from tests.processes import ENV, ROOT, python, run
from trainkeel.doctor.checks import Failed
from trainkeel.doctor.comparisons import check_graphs
from trainkeel.doctor.frameworks.torch_framework import TorchFramework
from trainkeel.doctor.frameworks.torch_noise import SharedNoise
from trainkeel.doctor.plan import PLAN, find_plans, read_plan
from trainkeel.doctor.session import Session
from trainkeel.torch.kernels import cuda_graphs

TWO_AGENTS = """
framework: torch
trainers:
  agent: {command: train --preset tiny, checks: [agreement, bf16]}
  control: {command: train --preset tiny env.id=Pendulum-v1 model.kind=control, checks: [bf16]}
"""
WRONG_UNDER_AUTOCAST = """

_correct = RSSM.observe


def _observe(self, *args, **kwargs):
    latent, logits = _correct(self, *args, **kwargs)
    return latent, logits * (8 if torch.is_autocast_enabled("cpu") else 1)


RSSM.observe = _observe
"""


@pytest.mark.slow
def test_a_fault_under_autocast_fails_its_row_and_no_other(tmp_path):
    package = shutil.copytree(ROOT / "packages/rl-tools/src/rl_tools", tmp_path / "rl_tools")
    (package / PLAN).write_text(TWO_AGENTS)
    with (package / "models" / "rssm.py").open("a") as file:
        file.write(WRONG_UNDER_AUTOCAST)
    checks = ["--check=agreement", "--check=bf16", "--device=cpu", "--json"]
    done = run(python("-m", "trainkeel", "doctor", "rl-tools", *checks), 1, ENV | {"PYTHONPATH": str(tmp_path)})
    rows = json.loads(done.stdout)["rows"]
    assert [(row["check"], row["subject"], row["status"]) for row in rows] == [
        ("start", "", "passed"),
        ("agreement", "agent", "passed"),
        ("bf16", "agent", "failed"),
        ("bf16", "control", "passed"),
    ]
    assert "for fp32" in rows[2]["detail"]


def test_the_check_of_graphs_tells_a_replay_from_a_stale_one(tmp_path, monkeypatch):
    from rl_tools.training.learner import Learner

    def with_graphs(learner, agent, *args, build=Learner.__init__):
        build(learner, agent, *args)
        agent.rssm.graphs = cuda_graphs.Graphs() if agent.config.cuda_graph else None

    session = Session(read_plan(find_plans()["rl-tools"]), TorchFramework("cpu"), tmp_path)
    with taped_graphs():
        with pytest.raises(Failed, match="no CUDA graph was recorded"):  # The learner asks for them only on CUDA.
            check_graphs(session, "agent")
        monkeypatch.setattr(Learner, "__init__", with_graphs)
        assert check_graphs(session, "agent") == "equal to steps without graphs"
        with monkeypatch.context() as patch, pytest.raises(Failed, match="at step 2"):
            patch.setattr(cuda_graphs, "capture", lambda work, device: (work(), lambda: None))
            check_graphs(session, "agent")


def test_shared_noise_ignores_the_generator_and_the_precision():
    def draw(seed, dtype):
        generator = torch.Generator().manual_seed(seed)
        with SharedNoise():
            like = torch.empty(50, dtype=dtype)
            found = [torch.randn(50, generator=generator, dtype=dtype), torch.randn_like(like), torch.rand_like(like)]
            return torch.stack([x.bfloat16() for x in (*found, torch.randint(9, (50,), generator=generator))])

    first = draw(0, torch.float32)
    assert torch.equal(first, draw(1, torch.bfloat16)) and not torch.equal(first[0], first[1])


def test_jax_flops_count_every_pass_of_a_scan():
    import jax

    from trainkeel.doctor.frameworks.jax_flops import count_flops

    class Parts:
        update = staticmethod(jax.jit(lambda x, w: jax.lax.scan(lambda x, _: (x @ w, None), x, length=7)[0]))

    trainer = {"parts": Parts()}
    x, w = jax.numpy.ones((3, 5)), jax.numpy.ones((5, 5))
    assert count_flops(lambda: trainer["parts"].update(x, w), trainer, "parts.update") == 7 * 2 * 3 * 5 * 5
