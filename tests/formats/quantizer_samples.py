"""Small samples of tokenizer-train's other quantizers and convolutional networks, and of a picture's codes.

`python -m tests.formats.quantizer_samples tests/data/formats/tokenizer-train-vN.zip` freezes a new set.
"""

import shutil

import numpy as np

import tokenizer_train as tt
from tests.formats.freezing import freeze

KINDS = ("fsq", "bsq", "residual")
PICTURE = (np.add.outer(np.arange(21), 3 * np.arange(35)) * 7 % 256).astype(np.uint8)[None]


def write():
    """Into the current folder."""
    for kind in KINDS:
        model = {"quantizer": kind, "codes_per_patch": 2, "network": "convolution"}
        tt.train(
            "run", preset="tiny", overrides={"model": model, "run.steps": 20, "data.image_size": 16, "eval.shown": 0}
        )
        tt.export("run", kind)
        shutil.rmtree("run")
        tt.encode(kind, f"{kind}-codes", source=PICTURE)
        tt.decode(kind, f"{kind}-decoded", source=f"{kind}-codes")


if __name__ == "__main__":
    freeze(write)
