"""Small samples of rl-tools' control agent, runs with logged data and masks, episodes and ONNX policies.

`python -m tests.formats.agent_samples tests/data/formats/rl-tools-vN.zip` freezes a new set.
"""

import json
import shutil
from pathlib import Path

import numpy as np

import rl_tools
from tests.formats.freezing import freeze

DOORS = "tests.rl_tools.worlds:Doors"
SMALL = {"run.steps": 2, "run.keep": 1, "eval.open_loop": 0, "loss.exploration": 0.1, "replay.capacity": 24}
RUNS = {"control": {"model.kind": "control"}, "dreamer": {}, "offline": {"data.offline": True}}


def write():
    """Into the current folder."""
    rl_tools.collect(out="doors.npz", policy="random", episodes=2, overrides={"env.id": DOORS})
    for name, keys in RUNS.items():
        # The episodes are passed as arrays, so that no path of this machine is stored.
        settings = [SMALL | keys | ({} if name == "offline" else {"env.id": DOORS})]
        rl_tools.train(name, preset="tiny", config=settings, data=dict(np.load("doors.npz")))
    rl_tools.export("control", "export", onnx=True)
    for path in [*Path().rglob("report.html"), *Path().rglob("tensorboard")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    Path("outputs.json").write_text(json.dumps({name: outputs(name) for name in [*RUNS, "export"]}))


def outputs(path):
    """The value of one observation, and the action in it."""
    agent, doors = rl_tools.load_model(path), np.float32([0, 1, 0, 1])
    action, state = agent.act(doors, deterministic=True, action_mask=doors)
    return [action, agent.predict([x[:, None] for x in state.latent])["value"].item()]


if __name__ == "__main__":
    freeze(write)
