"""Small samples of lsgm-utils' priors that are conditioned on classes and on vectors.

`python -m tests.formats.conditional_samples tests/data/formats/lsgm-utils-vN.zip` freezes a new set.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import torch

import lsgm_utils as lsgm
from tests.formats.freezing import freeze

LATENTS = np.sin(np.arange(48.0)).reshape(24, 2)
CONDITIONS = {"class": np.arange(24) % 3, "vector": 5 * np.cos(np.arange(72.0)).reshape(24, 3)}
SMALL = {
    "run": {"steps": 4, "keep": 1},
    "batch_size": 8,
    "model": {"num_channels": 8, "num_blocks": 1, "embedding_dim": 4},
    "optimizer": {"lr": 0.1, "schedule": "constant", "warmup": 0},
    "eval.shown": 0,
}


def write():
    """Into the current folder."""
    for kind, conditions in CONDITIONS.items():
        # The data is passed as arrays, so that no path of this machine is stored.
        lsgm.train_prior(LATENTS, kind, config=[SMALL], overrides={"model.conditioning": kind}, conditions=conditions)
        lsgm.export(kind, f"{kind}-export")
    for path in [*Path().rglob("report.html"), *Path().rglob("tensorboard")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    Path("outputs.json").write_text(json.dumps({kind: outputs(kind, kind) for kind in CONDITIONS}))


def outputs(kind, path):
    """The predicted noise of one latent under three conditions and under the null condition."""
    prior, z, t = lsgm.load_model(path).prior, torch.ones(4, 2), torch.full((4,), 0.1)
    conditions = torch.from_numpy(CONDITIONS[kind][:4])
    dropped = torch.tensor([False, False, False, True])
    return prior(z, t, conditions if kind == "class" else conditions.float(), dropped).flatten().tolist()


if __name__ == "__main__":
    freeze(write)
