"""The control agents, episodes, masks and ONNX policies that earlier releases of rl-tools stored still open."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import rl_tools
from tests.formats.agent_samples import RUNS, outputs
from trainkeel import open_checkpoint


@pytest.fixture(scope="module", params=["rl-tools-v1"])
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    shutil.unpack_archive(Path(__file__).parents[1] / "data" / "formats" / f"{request.param}.zip", folder)
    return folder


@pytest.mark.parametrize("name", [*RUNS, "export"])
def test_an_agent_computes_what_it_did(stored, name):
    expected = json.loads((stored / "outputs.json").read_text())[name]
    assert outputs(stored / name) == pytest.approx(expected, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_continues_on_its_episodes(stored, name, tmp_path, caplog):
    out = shutil.copytree(stored / name, tmp_path / name)
    config = open_checkpoint(out).about["config"]
    results = rl_tools.train(out, config=config, overrides=["run.steps=3"], data=stored / "doors.npz")
    assert results["step"] == 3 and "is at step 2" in caplog.text and "not bit for bit" not in caplog.text


def test_the_onnx_policy_acts_as_it_did(stored):
    inputs = {
        "observation": np.float32([0, 1, 0, 1]),
        "action_mask": np.int8([0, 1, 0, 1]),
        "agent_state": np.zeros(4, np.float32),
    }
    action, _ = onnxruntime.InferenceSession(stored / "export/policy.onnx").run(None, inputs)
    assert action == outputs(stored / "export")[0]
