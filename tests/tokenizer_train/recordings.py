"""Inputs, outputs and tiny checkpoints recorded from the original project."""

import json
from functools import cache
from pathlib import Path

from safetensors.torch import load_file

import tokenizer_train as tt

DATA = Path(__file__).parents[1] / "data" / "tokenizer_train"
NAMES = ["2d", "1d", "prologue", "post", "grey"]


@cache
class Recording:
    def __init__(self, name):
        self.folder = DATA / name
        self.case = json.loads((self.folder / "case.json").read_text())
        self.want = load_file(self.folder / "expected.safetensors")
        self.images, self.labels, self.tokens = (self.want[key] for key in ("images", "labels", "tokens"))
        self.config = tt.load_config(["--config", str(self.folder / "config.yaml")])
        self.tokenizer = tt.load_original_tokenizer(
            self.folder / "tokenizer", self.config, ema=self.case["tokenizer_ema"]
        )
        self.prior = tt.load_original_prior(
            self.folder / self.case["prior_folder"], self.config, ema=self.case["prior_ema"]
        )

    def matches(self, key, got, tolerance=2e-4):
        """To within a share of the largest recorded value."""
        want = self.want[key]
        return got.shape == want.shape and (got - want).abs().max() <= tolerance * want.abs().max()
