"""What tokenizer-train's CPU presets reach on Fashion-MNIST. The runs stay in runs/bench."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import tokenizer_train as tt
from tools.bench.harness import Row, spread

RUNS = Path("runs/bench")


def _both_stages(name: str, preset: str, seed: int = 0) -> tuple[Path, Path, Row]:
    """The two run folders, and the time that the two commands took from start to exit."""
    tokenizer, prior = RUNS / name / "tokenizer", RUNS / name / "prior"
    shutil.rmtree(RUNS / name, ignore_errors=True)
    began = os.times()
    for words in (["train", "--out", tokenizer], ["train-prior", "--from", tokenizer, "--out", prior]):
        command = [sys.executable, "-m", "tokenizer_train", *map(str, words), "--preset", preset, f"run.seed={seed}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    end = os.times()
    cpu = end.children_user + end.children_system - began.children_user - began.children_system
    return tokenizer, prior, {"minutes": (end.elapsed - began.elapsed) / 60, "CPU minutes": cpu / 60}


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
