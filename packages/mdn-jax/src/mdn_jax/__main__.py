"""The `mdn-jax` command. Each verb is one Python call."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import mdn_jax
from trainkeel.commands import TRAINING, CommandLine, add_allow_code, add_import_paths, add_seed, calling

_call = partial(calling, mdn_jax)


class _Labels(argparse.Action):
    """Collects each NAME=LABEL into one mapping."""

    def __call__(self, parser: argparse.ArgumentParser, options: Any, text: Any, flag: str | None = None) -> None:
        (name, _, label), given = text.partition("="), options.given or {}
        if not label or name in given:
            raise argparse.ArgumentError(self, f"expected NAME=LABEL, once for each name; got {text}")
        options.given = given | {name: label}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one verb and return its exit status."""
    cli = CommandLine("mdn-jax", "Amortised Bayesian inference: from a simulator or a table to a calibrated posterior.")

    configure = _call("train_config", TRAINING)
    summary = "learn a posterior from data.task=NAME, or from data.source=FILE data.parameters=[a,b]"
    cli.add_training("train", configure, _call("train"), summary)

    summary = "run a slow simulator into a folder that train and eval read"
    parser = cli.add_training("simulate", configure, _call("simulate"), summary)
    parser.add_argument("--workers", type=int, default=1, help="processes (default: 1); 0 simulates in this one")
    parser.add_argument("--shard", metavar="I/N", default="0/1", help="run every N-th chunk, from number I = 0...N−1")

    parser = cli.add_reading("infer", _call("infer"), "draw parameters for observations, and summarise")
    parser.add_argument("--observations", metavar="FILE", type=Path, required=True, help="a CSV, or an NPZ with x")
    parser.add_argument("--out", metavar="FILE", help="the draws, as .csv, .npz or ArviZ's .nc")
    parser.add_argument("--draws", type=int, default=4000, help="draws per observation (default: 4000)")
    add_seed(parser)
    parser.add_argument("--summary-out", metavar="FILE", help="the summary table, as .csv")
    parser.add_argument("--plot", metavar="FILE", help="a corner plot of the first observation: .png, .pdf or .svg")
    explanation = "run the simulator for predictive checks, as a figure or as ArviZ's .nc"
    parser.add_argument("--predictive", metavar="FILE", help=explanation)
    explanation = "condition on a categorical parameter, as for the posterior within one model; repeatable"
    parser.add_argument("--given", metavar="NAME=LABEL", action=_Labels, help=explanation)
    add_allow_code(parser)

    summary = "test calibration (SBC, coverage, TARP, C2ST, log density), as JSON with a verdict"
    parser = cli.add_reading("eval", _call("evaluate"), summary)
    parser.add_argument("--plots", metavar="FOLDER", help="write the corner plot, the ranks and the coverage here")
    add_allow_code(parser)

    cli.add_export(_call("export"))

    parser = cli.add("import", _call("import_original"), "convert a run of the original project to an export")
    add_import_paths(parser, "RUN", "the folder that holds post_mdn")
    parser.add_argument("--statistics", metavar="FILE", help="an .npz with the x_mean and x_std that its script used")
    parser.add_argument("--names", metavar="A,B", type=lambda text: text.split(","), help="the parameters' names")

    cli.add_presets(Path(__file__).with_name("presets"))
    return cli.main(argv)


if __name__ == "__main__":
    sys.exit(main())
