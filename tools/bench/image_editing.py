"""How well `inpaint` and `score` do on Fashion-MNIST in both image packages. Runs that exist are used again."""

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import numpy as np
from scipy.stats import rankdata

import lsgm_utils as lsgm
import tokenizer_train as tt
from tools.bench.harness import RUNS, Row
from trainkeel.vision import DataConfig, ImageSet, open_data, to_pixels

FASHION = DataConfig(source="fashion-mnist", eval_fraction=0.03)  # The split of both packages' preset cpu.
# The pixels of each half, the number of test images, and the number of completions of each.
HALVES = {"bottom": (np.s_[14:, :], 300, 64), "top": (np.s_[:14, :], 100, 16), "right": (np.s_[:, 14:], 100, 16)}
USUAL_CLASSES = (0, 1, 2)
ONE_CLASS_STEPS = {tt: (1500, 500), lsgm: (400, 400)}  # Of each stage. A class has a tenth of the images.


def _pixels(images: ImageSet) -> np.ndarray:
    """Return uint8 [n, 28, 28]."""
    return to_pixels(images.load_batch(np.arange(len(images)))["images"])[..., 0]


def _both_stages(package: ModuleType, first: Path, second: Path, keys: Sequence[Sequence[str]] = ((), ())) -> Path:
    """Train both stages of the preset cpu, unless they are finished, and return the prior's folder."""
    if not (second / "results.json").exists():
        package.train(first, preset="cpu", overrides=keys[0])
        package.train_prior(first, second, overrides=keys[1])
    return second


def _psnr(guess: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the mean PSNR of pixels [n, hidden], as `eval` has it, and the PSNR of all their errors pooled."""
    errors = np.mean((guess - truth.astype(float)) ** 2, 1) / 255**2
    return np.array([-10 * np.log10(errors).mean(), -10 * np.log10(errors.mean())])


def gaussian_mean(train: np.ndarray, images: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """Return the mean of the hidden pixels, given the others, under a Gaussian fitted to the training images."""
    mean, covariance = train.mean(0), np.cov(train.reshape(len(train), -1).T)
    known = ~hidden.ravel()
    weights = np.linalg.solve(covariance[known][:, known] + np.eye(known.sum()), covariance[known][:, ~known])
    return np.asarray((mean[hidden] + (images - mean)[:, ~hidden] @ weights).clip(0, 255))


def inpainting() -> list[Row]:
    """Complete halves of test images without their labels. Only the hidden pixels are scored."""
    tokenizer, vae = RUNS / "cpu" / "tokenizer", RUNS / "lsgm-conditional" / "vae"
    priors = {
        tt: _both_stages(tt, tokenizer, tokenizer.with_name("prior")),
        lsgm: _both_stages(lsgm, vae, vae.with_name("prior"), [(), ["model.conditioning=class"]]),
    }
    data = open_data(FASHION)
    train, test = _pixels(data.train), _pixels(data.test)
    rows: list[Row] = []
    for half, (place, count, completions) in HALVES.items():
        images = test[:count]
        hidden = np.zeros((28, 28), bool)
        hidden[place] = True
        truth = images[:, hidden]
        baseline = _psnr(gaussian_mean(train, images, hidden), truth)
        for package, prior in priors.items():
            filled = package.inpaint(prior, source=images, mask=half, completions=completions)["images"][..., 0]
            ours = _psnr(filled.mean(1)[:, hidden], truth)
            scores = {"mean, dB": f"{ours[0]:.2f}", "Gaussian, dB": f"{baseline[0]:.2f}"}
            gains = dict(zip(("gain", "gain, pooled"), (f"{gain:+.2f}" for gain in ours - baseline), strict=True))
            rows.append({"package": package.__name__, "hidden": half, **scores, **gains})
    return rows


def auroc(scores: np.ndarray, is_unusual: np.ndarray) -> float:
    """Return the probability that an unusual image scores above an ordinary one."""
    count = is_unusual.sum()
    return float((rankdata(scores)[is_unusual].mean() - (count + 1) / 2) / (len(scores) - count))


def one_class_prior(package: ModuleType, label: int) -> Path:
    """Train on one class, of which a fifth is held out for the calibration."""
    folder, data = RUNS / "one-class" / f"{package.__name__}-{label}", open_data(FASHION)
    folder.mkdir(parents=True, exist_ok=True)
    if not (source := folder / "images.npy").exists():
        np.save(source, _pixels(data.train)[data.train.labels == label])
    first, second = ([f"run.steps={steps}"] for steps in ONE_CLASS_STEPS[package])
    first += [f"data.source={source}", "data.eval_fraction=0.2"]
    return _both_stages(package, folder / "first", folder / "prior", [first, second])


def anomalies() -> list[Row]:
    """Score all test images. Beside the anomaly score's AUROC stand those of simpler statistics."""
    test = open_data(FASHION).test
    images = np.concatenate([_pixels(test), np.zeros((1, 28, 28), np.uint8)])  # A blank image comes last.
    rows: list[Row] = []
    for package in (tt, lsgm):
        found = []
        for label in USUAL_CLASSES:
            keys = ["likelihood.draws=1", "likelihood.tol=1e-3"] if package is lsgm else []
            prior = one_class_prior(package, label)
            scores = package.score(prior, source=images, overrides=keys)["scores"]
            scores["distance to the mean"] = ((images - np.load(prior.with_name("images.npy")).mean(0)) ** 2).sum(
                (1, 2)
            )
            is_unusual = np.asarray(test.labels != label)
            statistics = ("anomaly", "mse", "nll", "distance to the mean")
            found.append({name: auroc(scores[name][:-1], is_unusual) for name in statistics})
            found[-1]["false alarms"] = float(np.mean(scores["p_value"][:-1][~is_unusual] < 0.05))
            found[-1]["p of a blank image"] = float(scores["p_value"][-1])
            rows.append({"package": package.__name__, "class": test.classes[label], **found[-1]})
        means = {name: float(np.mean([row[name] for row in found])) for name in found[0]}
        rows.append({"package": package.__name__, "class": "mean", **means})
    return rows
