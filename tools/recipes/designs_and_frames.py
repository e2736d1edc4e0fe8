"""Does a tokenizer carry over from one kind of picture to another, and what does it cost to learn both?

layered-flux generates designs, and an rl-tools agent is filmed swinging a pendulum. tokenizer-train learns from the
designs, from the frames, and from half of each, with equal numbers of images and steps. Each is tested on both kinds.
"""

from pathlib import Path
from typing import Any

import numpy as np

import layered_flux
import rl_tools
import tokenizer_train
from tools.recipes.study import complete, in_rows, main, publish, with_error
from trainkeel.vision import psnr

SIZE = 32


def designs(count: int, seed: int) -> np.ndarray:
    generator = layered_flux.DesignGenerator(layered_flux.SynthConfig(count=count, seed=seed, size=SIZE))
    return np.stack([design.image for design in generator])


def frames(agent: Path, episodes: int, seed: int) -> np.ndarray:
    recorded = rl_tools.record(agent, episodes=episodes, image_size=SIZE, overrides={"eval.seed": seed})
    return np.asarray(recorded["images"])


def mean_psnr(images: np.ndarray, guesses: np.ndarray) -> float:
    a, b = (np.moveaxis(x, -1, 1) for x in np.broadcast_arrays(images, guesses))
    return float(psnr(a, b, data_range=255).mean())


def recipe(out: Path, tiny: bool = False, seeds: int = 3) -> dict[str, Any]:
    # Short episodes and little training: an agent that balances for long would show the same frame again and again.
    pendulum = {"env.id": "Pendulum-v1", "env.action_repeat": 3, "env.time_limit": 15 if tiny else 72}
    length = {"run.steps": 2 if tiny else 250, "eval.open_loop": 0}
    complete(rl_tools.train, agent := out / "agent", preset="tiny" if tiny else "cpu", overrides=pendulum | length)

    # Test images come from other episodes and from another seed of the generator.
    train, test = ({"frames": frames(agent, n, seed)} for seed, n in enumerate((6, 2) if tiny else (60, 20)))
    for seed, split in enumerate((train, test)):
        split["designs"] = designs(len(split["frames"]), seed)
    half = len(train["frames"]) // 2
    sources = train | {"both": np.concatenate([images[:half] for images in train.values()])}

    settings = {"data.image_size": SIZE, "run.steps": 10 if tiny else 400, "run.eval_every": 0}
    scores = {name: {kind: list[float]() for kind in test} for name in sources}
    shown = {"test images": list(test.values())}
    for name, images in sources.items():
        for seed in range(seeds):
            run, overrides = out / f"{name}-{seed}", settings | {"run.seed": seed}
            complete(tokenizer_train.train, run, preset="tiny" if tiny else "demo", overrides=overrides, data=images)
            shown[name] = [tokenizer_train.reconstruct(run, source=x)["images"] for x in test.values()]
            for kind, copies in zip(test, shown[name], strict=True):
                scores[name][kind].append(mean_psnr(test[kind], copies))

    table = [{"trained on": name} | {kind: with_error(x, 1) for kind, x in row.items()} for name, row in scores.items()]
    constant = {kind: f"{mean_psnr(images, train[kind].mean(0)):.1f}" for kind, images in test.items()}
    table.append({"trained on": "no tokenizer: that kind's mean image"} | constant)
    spread = np.linspace(0, len(test["frames"]) - 1, 10, dtype=int)
    sections = {
        "Question": __doc__,
        f"PSNR in dB on {len(test['frames'])} test images of each kind: mean ± standard error over seeds": table,
        f"From the top: {', '.join(shown)}": in_rows(np.vstack([x[spread] for x in row]) for row in shown.values()),
    }
    return publish(out, "Designs and frames for a tokenizer", sections, scores)


if __name__ == "__main__":
    main(recipe, __doc__)
