"""A small convolutional VAE of lsgm-utils, and the latents of a whole picture.

`python -m tests.formats.latent_samples tests/data/formats/lsgm-utils-latents-vN.zip` freezes a new set.
"""

import shutil

import numpy as np

import lsgm_utils as lsgm
from tests.formats.freezing import freeze

PICTURES = (127 + 120 * np.sin(np.arange(24 * 11 * 14 * 3) / 7)).astype(np.uint8).reshape(24, 11, 14, 3)
SMALL = {
    "run.steps": 20,
    "batch_size": 8,
    "data.image_size": 8,
    "model.light": {"channels": [4], "hidden": [], "latents": 2, "convolutional": True},
    "optimizer": {"lr": 0.03, "warmup": 0},
    "eval.shown": 0,
}


def write():
    """Into the current folder."""
    lsgm.train("run", data=PICTURES, overrides=SMALL)
    lsgm.export("run", "export")
    shutil.rmtree("run")
    lsgm.encode("export", "codes", source=PICTURES[:1])
    lsgm.decode("export", "decoded", source="codes")


if __name__ == "__main__":
    freeze(write)
