"""One small sample of each stored format, and what it gives when it is read.

`python -m tests.formats.samples tests/data/formats/vN.zip` freezes a new set. An existing one is never made again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import torch

import layered_flux
import lsgm_utils
import mdn_jax
import rl_tools
import tokenizer_train
from tests.formats.freezing import freeze
from tests.processes import python, run

SHORT = {"run.steps": 2, "run.keep": 1}
PICTURES = SHORT | {"eval.images": 4, "eval.shown": 0}
PACKAGES = {
    "tokenizer": tokenizer_train,
    "prior": tokenizer_train,
    "sharded": tokenizer_train,
    "vae": lsgm_utils,
    "score-prior": lsgm_utils,
    "layers": layered_flux,
    "agent": rl_tools,
    "posterior": mdn_jax,
}
EXPORTED = ("prior", "score-prior", "layers", "agent", "posterior")


def write():
    """Into the current folder."""
    tokenizer_train.train("tokenizer", preset="tiny", overrides=PICTURES)
    tokenizer_train.train_prior("tokenizer", "prior", overrides=PICTURES)
    keys = [f"{key}={value}" for key, value in (PICTURES | {"run.strategy": "fsdp"}).items()]
    run(python("-m", "tokenizer_train", "train-prior", "--from=tokenizer", "--out=sharded", *keys, ranks=2))
    tokenizer_train.tokenize("tokenizer", "tokens.npz", split="validation")
    lsgm_utils.train("vae", preset="tiny", overrides=PICTURES)
    lsgm_utils.train_prior("vae", "score-prior", overrides=PICTURES)
    layered_flux.train("layers", preset="tiny", overrides=SHORT | {"synth.count": 24, "eval.shown": 0})
    layered_flux.synth("designs", n=1, preset="tiny")
    layered_flux.decompose("designs", "layers", "decomposed")
    rl_tools.train("agent", preset="tiny", overrides=SHORT | {"eval.open_loop": 0})
    mdn_jax.train("posterior", preset="tiny", overrides=SHORT)
    mdn_jax.simulate("simulations", preset="tiny", workers=0, overrides={"data.simulations": 60})
    tokenizer_train.fid(pictures(), pictures(), features=torch.nn.Flatten(), save_statistics="statistics.npz")
    for name in EXPORTED:
        PACKAGES[name].export(name, f"{name}-export")
    for name in PACKAGES:  # What is made again as a run continues.
        Path(name, "report.html").unlink()
        for folder in ("cache", "media", "tensorboard"):
            shutil.rmtree(Path(name, folder), ignore_errors=True)
    Path("outputs.json").write_text(json.dumps({name: outputs(name, name) for name in PACKAGES}))


def pictures():
    return (np.arange(30 * 12).reshape(30, 2, 2, 3) ** 2 % 251).astype(np.uint8)


@torch.no_grad()
def outputs(name, path):
    """What the model computes from fixed inputs, so that weights that load but mean something else are noticed."""
    model, image = PACKAGES[name].load_model(path), torch.arange(784.0).sin().reshape(1, 1, 28, 28)
    tokens = torch.arange(49)[None] % 32
    if name == "tokenizer":
        found = model.decode(tokens)
    elif name in ("prior", "sharded"):
        found = model.prior(tokens, torch.tensor([3]))
    elif name == "vae":
        found = model.vae(image, [torch.zeros(1, *shape) for shape in model.vae.latent_shapes])[2][-1]
    elif name == "score-prior":
        found = model.prior(
            image.flatten()[: np.prod(model.prior.shape)].reshape(1, *model.prior.shape), torch.ones(1) / 2
        )
    elif name == "layers":
        boxes = [(0, 0, 16, 16), (0, 0, 16, 16), (4, 4, 12, 12)]
        condition = model.condition(np.resize(pictures(), (16, 16, 3)), boxes)
        found = model.velocity(model.encode(image.flatten().repeat(4)[:3072].reshape(3, 4, 16, 16)), 0.5, condition)
    elif name == "agent":
        found = torch.stack([x.float().sum() for _, x in sorted(model.state_dict().items())])
    else:
        found = model.log_prob(np.array([[0.1, -0.3], [0.5, 0.2]]), np.array([[0.0, 0.1], [0.2, -0.1]]))
    flat = np.asarray(found).ravel()
    return flat[:: max(len(flat) // 50, 1)].tolist()


if __name__ == "__main__":
    freeze(write)
