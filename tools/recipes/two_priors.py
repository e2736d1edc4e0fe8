"""On one tokenizer and with equal CPU time, which prior draws better images: one over ids, or one over latents?

tokenizer-train's autoregressive prior models the ids of Fashion-MNIST. lsgm-utils' score prior models the same
tokens before quantization. Neither sees a label, and both go through the same codebook and decoder.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import lsgm_utils
import tokenizer_train
from tools.recipes.study import complete, in_rows, main, publish, with_error
from trainkeel.vision import DataConfig, open_data, pixel_frechet_distance, to_pixels

TOKENIZER = {"run.steps": 2500, "model.patch_size": 7, "model.code_dim": 4}
# The priors' steps are set for equal CPU time on one thread. The report shows what they did take.
AUTOREGRESSIVE = {"run.steps": 1000, "batch_size": 64, "eval.images": 500, "sampling.guidance": 0}
SCORE = {
    "run.steps": 1300,
    "batch_size": 256,
    "eval.images": 100,
    "model.num_channels": 192,
    "objective.iw_sample_p": "drop_all_uniform",
    "sampling.solver": "heun2",
    "sampling.steps": 16,
}
TINY = {"run.steps": 10, "batch_size": 12}
TEMPERATURES = (0.9, 1.0, 1.1)


def recipe(out: Path, tiny: bool = False, seeds: int = 3) -> dict[str, Any]:
    data = open_data(DataConfig(source="sample" if tiny else "fashion-mnist"))
    # As bare arrays the images have no labels, which only one of the priors could use.
    train, validation, test = (
        to_pixels(images.load_batch(np.arange(len(images))[: 200 if tiny else None])["images"])
        for images in (data.train, data.validation, data.test)
    )
    count, distance = 100 if tiny else 5000, partial(pixel_frechet_distance, train=train[:5000])

    def fit(command: Callable[..., Any], run: Path, settings: dict[str, Any], seed: int) -> float:
        overrides = settings | {"run.seed": seed, "run.eval_every": 0, "run.save_every": 0} | (TINY if tiny else {})
        return complete(command, run, preset="tiny" if tiny else "cpu", overrides=overrides, data=train)

    fit(tokenizer_train.train, tokenizer := out / "tokenizer", TOKENIZER, seed=0)
    autoencoder = tokenizer_train.Autoencoder(tokenizer_train.load_model(tokenizer))
    priors: dict[str, tuple[Callable[..., Any], Callable[..., Any], dict[str, Any]]] = {
        "autoregressive": (partial(tokenizer_train.train_prior, tokenizer), tokenizer_train.sample, AUTOREGRESSIVE),
        "score": (
            partial(lsgm_utils.train_prior, autoencoder),
            partial(lsgm_utils.sample, networks={"vae": autoencoder}),
            SCORE,
        ),
    }

    # What a perfect prior would draw, and what it would with a perfect tokenizer too.
    real = train[-count:]
    shown = {"real": real, "reconstructed": tokenizer_train.reconstruct(tokenizer, source=real)["images"]}
    table = [{"images": name, "Fréchet distance": f"{distance(x, test):.2f}"} for name, x in shown.items()]
    figures: dict[str, list[dict[str, float]]] = {name: [] for name in priors}
    for name, (train_prior, sample, settings) in priors.items():
        for seed in range(seeds):
            seconds = fit(train_prior, run := out / f"{name}-{seed}", settings, seed)
            tried = {
                t: distance(sample(run, len(validation), overrides={"sampling.temperature": t})["images"], validation)
                for t in TEMPERATURES
            }
            best = min(tried, key=tried.__getitem__)
            shown[name] = sample(run, count, seed=1 + seed, overrides={"sampling.temperature": best})["images"]
            figures[name].append({"distance": distance(shown[name], test), "seconds": seconds, "temperature": best})
        table.append(
            {
                "images": f"{name} prior",
                "Fréchet distance": with_error([row["distance"] for row in figures[name]], 2),
                "CPU seconds": with_error([row["seconds"] for row in figures[name]], 1),
                "temperatures, chosen on validation": ", ".join(str(row["temperature"]) for row in figures[name]),
            }
        )

    sections = {
        "Question": __doc__,
        f"{count:,} images against the test set: mean ± standard error over the priors' seeds": table,
        f"From the top: {', '.join(shown)}": in_rows(shown.values()),
    }
    return publish(out, "Two priors, one latent space", sections, figures)


if __name__ == "__main__":
    main(recipe, __doc__)
