"""Every package's trainers, built by their own commands and ready to step."""

import contextlib
import importlib
import itertools
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainkeel import Checkpoints, seed_globals, to_dict


class Kind(NamedTuple):
    package: str
    after: str | None = None  # The stage that it builds on.


KINDS = {
    "tokenizer": Kind("tokenizer_train"),
    "prior": Kind("tokenizer_train", "tokenizer"),
    "vae": Kind("lsgm_utils"),
    "score prior": Kind("lsgm_utils", "vae"),
    "flux": Kind("layered_flux"),
    "agent": Kind("rl_tools"),
    "posterior": Kind("mdn_jax"),
}
TORCH = [name for name in KINDS if name != "posterior"]

_SAMPLE = {"data.source": "sample"}  # A step is the same on fewer images, and stage 2 encodes them first.
_TRANSFORMER = {"layers": 6, "dim": 384, "heads": 6}
# A preset and overrides.
SIZES: dict[str, dict[str, tuple[str, dict[str, Any]]]] = {
    "tiny": {name: ("tiny", {}) for name in KINDS},
    "cpu": {name: ("cpu", {}) for name in KINDS}
    | {"tokenizer": ("cpu", _SAMPLE), "vae": ("cpu", _SAMPLE), "flux": ("cpu", {"synth.count": 1024})},
    "mid": {
        "tokenizer": (
            "2d",
            {"model.encoder": _TRANSFORMER, "model.decoder": _TRANSFORMER, "batch_size": 8, "phases": "99:DO_L1:1"},
        ),
        "prior": ("2d", {"model": _TRANSFORMER, "batch_size": 8, "tokens.crops": "center"}),
        "vae": ("mnist", {"model.nvae": {"num_channels_enc": 32, "num_channels_dec": 32}, "batch_size": 8} | _SAMPLE),
        "score prior": ("mnist", {"model": {"num_channels": 128, "num_blocks": 2}, "batch_size": 8}),
        "flux": (
            "cld",
            {"model.size": 256, "model.text_length": 128, "synth.count": 2, "batch_size": 1, "accumulation": 1}
            | {"lora": {"rank": 16, "alpha": 16}, "eval.designs": 0, "gradient_checkpointing": False},
        ),
        "agent": (
            "gpu-small",
            {"model": {"deter": 512, "hidden": 256, "units": 256}, "replay.length": 16, "env.id": "CartPole-v1"},
        ),
        "posterior": ("cpu", {"model.hidden": [512] * 4, "batch_size": 1000, "optimizer.updates": 10}),
    },
}


def _build(name: str, size: str, folder: Path, overrides: dict[str, Any]) -> Any:
    kind, (preset, keys) = KINDS[name], SIZES[size][name]
    verb = "train_prior" if kind.after else "train"
    command = importlib.import_module(f"{kind.package}.commands.{verb}")
    options: dict[str, Any] = {"preset": preset, "config": [_nested(keys)], "overrides": overrides}
    if size == "mid" and kind.package == "tokenizer_train":
        rng = np.random.default_rng(0)
        options["data"] = rng.integers(256, size=(8, 256, 256, 3), dtype=np.uint8), np.arange(8) % 2
        options["config"].append({"data": {"eval_fraction": 0.25}})
    if size == "mid" and name == "flux":
        from tools.bench.flux import write_flux

        paths = write_flux(folder / "base", heads=3, double=2, single=4).values()
        options["config"].append({"base": dict(zip(("flux", "adapter", "decoder"), paths, strict=False))})
    sources = []
    if kind.after:
        first = _build(kind.after, size, folder, {})
        first.initialise()
        about = {"config": to_dict(first.config), "info": first.info, "identity": first.identity}
        (folder / "first" / "checkpoints").mkdir(parents=True)
        Checkpoints(folder / "first" / "checkpoints").save(1, first.state, **about)
        first.close()
        sources = [folder / "first"]
    trainer = command.build_trainer(*sources, folder / "run", **options)
    if size == "mid" and name == "flux":
        from tools.bench.flux import with_text

        with_text(trainer.model)
    return trainer


def _nested(keys: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in keys.items():
        *parents, last = key.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = value
    return tree


@contextlib.contextmanager
def ready(name: str, size: str, overrides: dict[str, Any] | None = None) -> Iterator[Any]:
    """Yield a new trainer in the state that the loop leaves it in before its first step."""
    logging.getLogger(KINDS[name].package).setLevel(logging.ERROR)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(_build(name, size, Path(folder), overrides or {})) as trainer,
        trainer.ranks.activated(),
    ):
        trainer.initialise()
        trainer.prepare(Path(folder, "run"))
        yield trainer


def stepper(trainer: Any) -> Callable[[], Any]:
    """Return a function that runs the trainer's next step each time it is called."""
    steps = itertools.count(1)

    def step() -> Any:
        number = next(steps)
        seed_globals(0, "step", number)
        return trainer.step(number)

    return step
