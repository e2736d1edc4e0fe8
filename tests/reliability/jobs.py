"""The work that the tests do on one process and on several. As a script: `jobs.py FOLDER JOB...`, on each rank."""

import json
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import layered_flux
import lsgm_utils
import rl_tools
import tokenizer_train
from trainkeel import FolderState, Run
from trainkeel.checkpoints.serialization import Snapshot
from trainkeel.io.atomic import write_json
from trainkeel.torch import Runtime, fingerprint

TOKENS = {"eval.images": 20, "eval.batch_size": 7, "eval.shown": 0}
SCORE = {"eval.images": 8, "eval.batch_size": 3, "eval.shown": 0}
# Dropout and restarts draw per rank, so they are off where runs on different numbers of ranks are compared.
SAME_NOISE = {"label_dropout": 0, "sampling.guidance": 1}


def tokenizer(out, keys=None, preset="tiny"):
    tokenizer_train.train(out, preset=preset, overrides=TOKENS | {"restart.every": 0} | (keys or {}))


def prior(out, keys):
    more = {"optimizer.ema_half_life": 5, "eval.batch_size": 500}
    tokenizer_train.train_prior(out.parent.parent / "tokenizer", out, overrides=TOKENS | SAME_NOISE | more | keys)


def vae(out, keys):
    lsgm_utils.train(out, preset="tiny", overrides=SCORE | keys)


def score_prior(out, keys):
    lsgm_utils.train_prior(out.parent.parent / "vae", out, overrides=SCORE | {"model.dropout": 0} | keys)


def pixels(out, keys):
    layered_flux.train(out, preset="tiny", overrides={"synth.count": 24, "eval.shown": 0} | keys)


def lora(out, keys):
    own = {"lora.dropout": 0, "lora.rank": 4, "batch_size": 6, "eval.shown": 0, "sampling.steps": 1}
    layered_flux.train(out, preset="tiny-lora", overrides=own | {"gradient_checkpointing": True} | keys)


TRAINERS = {trainer.__name__: trainer for trainer in (tokenizer, prior, vae, score_prior, pixels, lora)}
SHARDED = {"prior": prior, "pixels": pixels, "lora": lora}
FSDP = {"run.strategy": "fsdp"}


def sources(folder):
    """What the second stages and the verbs start from."""
    tokenizer(folder.parent / "tokenizer", {"run.steps": 3})
    vae(folder.parent / "vae", {"run.steps": 2})
    layered_flux.synth(folder.parent / "designs", n=4, preset="tiny")
    for design in (folder.parent / "designs").glob("*/whole_image.png"):
        (folder.parent / "flat").mkdir(exist_ok=True)
        shutil.copy(design, folder.parent / "flat" / f"{design.parent.name}.png")


def first_updates(folder):
    for name, train in TRAINERS.items():
        train(folder / name, {"run.steps": 1})


def batch_statistics(folder):
    """Everything that looks at a whole batch or draws per rank."""
    tokenizer(folder / "gan", {"run.steps": 8, "restart.every": 2, "loss.gan_start": 0}, "tiny-prologue")
    for loss in ("r2dreamer", "infonce", "dreamerpro"):
        keys = {"run.steps": 3, "model.rep_loss": loss, "eval.open_loop": 0, "eval.episodes": 1}
        pictures = {"env.id": "rl_tools.catch:Catch", "env.image_size": [16, 16]}
        rl_tools.train(folder / loss, preset="tiny", overrides=keys | pictures)


def sharding(folder):
    for name, train in SHARDED.items():
        train(folder / f"{name}-straight", FSDP | {"run.steps": 2, "run.save_every": 1, "run.eval_every": 1})
        if Runtime().is_main:
            for copy in ("continued", "moved"):
                shutil.copytree(folder / f"{name}-straight", folder / f"{name}-{copy}")
                shutil.rmtree(folder / f"{name}-{copy}" / "checkpoints" / "step_00000002")
        train(folder / f"{name}-continued", FSDP | {"run.steps": 2, "run.save_every": 1, "run.eval_every": 1})


def mixed_precision(folder):
    """What a GPU takes by default."""
    for name in ("prior", "lora"):
        SHARDED[name](folder / f"{name}-bf16", FSDP | {"run.steps": 2, "run.eval_every": 0, "run.precision": "bf16"})


def resharding(folder):
    """Continue what three ranks have saved in shards, and what one process has saved whole."""
    for name, train in SHARDED.items():
        train(folder / f"{name}-moved", FSDP | {"run.steps": 2})
    prior(folder / "prior", FSDP | {"run.steps": 2})
    for name in ("prior", "pixels"):
        origin = folder.parent / "three" / f"{name}-straight"
        SHARDED[name](folder / f"{name}-tuned", FSDP | {"run.steps": 1, "run.init_from": origin, "optimizer.lr": 1e-12})


def verbs(folder):
    one, batches = folder.parent / "one", {"eval.batch_size": 4}
    tokenizer_train.sample(one / "prior", 10, folder / "samples.npz", overrides=batches)
    tokenizer_train.tokenize(one / "tokenizer", folder / "tokens.npz", split="validation", overrides=batches)
    lsgm_utils.sample(one / "score_prior", 10, folder / "lsgm.npz", overrides=batches)
    layered_flux.decompose(folder.parent / "flat", one / "pixels", folder / "layers")
    a, b = np.random.default_rng(0).integers(0, 256, (2, 25, 2, 2, 3), np.uint8)
    distance = tokenizer_train.fid(a, b, features=torch.nn.Flatten(), batch_size=4)["fid"]
    if Runtime().is_main:
        write_json(folder / "fid.json", distance)


@contextmanager
def watching(folder):
    """At each save, note which tensors differ between ranks, and the share of the network that each rank holds."""
    save, seen = Run.save, {}

    def watched(run, step, state, **options):
        parts = {name: part for name, part in state.items() if not isinstance(part, FolderState)}
        trees = [Snapshot(name, x if isinstance(x, dict) else x.state_dict()) for name, x in parts.items()]
        tensors = {f"{tree.name}.{key}": x for tree in trees for key, x in tree.tensors.items()}
        mine = {key: fingerprint({"": torch.as_tensor(x)}) for key, x in tensors.items()}
        network = state.get("network", state.get("prior"))
        weights = list(getattr(network, "network", network).parameters()) if network else []
        held = sum(getattr(p, "_local_tensor", p).numel() for p in weights) / max(sum(p.numel() for p in weights), 1)
        ranks = run.ranks.gather(mine)
        differing = [key for key in mine if any(other[key] != mine[key] for other in ranks)]
        seen[run.folder.name] = {"compared": len(mine), "differing": differing, "held": run.ranks.gather(held)}
        save(run, step, state, **options)

    with mock.patch.object(Run, "save", watched), mock.patch("trainkeel.training.loop.write_report"):
        yield
    if Runtime().is_main:
        (folder / "seen.json").write_text(json.dumps(seen))


def do(folder, *jobs):
    folder.mkdir(exist_ok=True)
    with watching(folder):
        for job in jobs:
            globals()[job](folder)


if __name__ == "__main__":
    do(Path(sys.argv[1]), *sys.argv[2:])
