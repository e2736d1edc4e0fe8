"""What tokenizer-train's CPU presets reach on Fashion-MNIST. The runs stay in runs/bench."""

from pathlib import Path

import tokenizer_train as tt
from tools.bench.harness import RUNS, Row, spread, train_afresh


def _both_stages(name: str, preset: str, seed: int = 0) -> tuple[Path, Path, Row]:
    """Train a tokenizer and its prior. Return their run folders, and the time of both commands together."""
    tokenizer, prior = RUNS / name / "tokenizer", RUNS / name / "prior"
    options = ["--preset", preset, f"run.seed={seed}"]
    first = train_afresh("tokenizer_train", tokenizer, "train", *options)
    second = train_afresh("tokenizer_train", prior, "train-prior", "--from", tokenizer, *options)
    return tokenizer, prior, {key: first[key] + second[key] for key in first}


def tokenizer_cpu() -> list[Row]:
    tokenizer, prior, minutes = _both_stages("cpu", "cpu")
    scores = minutes | tt.evaluate(tokenizer) | tt.evaluate(prior)
    return [{"score": name, "value": value} for name, value in scores.items() if isinstance(value, float)]


def prologue_vs_2d() -> list[Row]:
    rows: dict[str, Row] = {}
    for preset in ("compare-2d", "compare-prologue"):
        found = []
        for seed in range(3):
            tokenizer, prior, minutes = _both_stages(f"{preset}-{seed}", preset, seed)
            guided, unguided = tt.evaluate(prior), tt.evaluate(prior, setting="unguided")
            quick = ["eval.samples=0", "eval.fit_images=2"]  # The companion prior's scores are not needed.
            scores = {
                "CPU minutes": minutes["CPU minutes"],
                "psnr": tt.evaluate(tokenizer, overrides=quick if "prologue" in preset else [])["psnr"],
            }
            scores |= {name: value for name, value in guided.items() if "bits_per_image" in name or "another" in name}
            for name in ("frechet_distance", "class_accuracy"):
                scores |= {f"{name}, guided": guided[name], f"{name}, unguided": unguided[name]}
            found.append(scores)
        for name in found[0]:
            rows.setdefault(name, {"score": name})[preset] = spread([scores[name] for scores in found], digits=4)
    return list(rows.values())
