"""The `mdn-jax` command. Each verb is one Python call."""

import io
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mdn_jax
from trainkeel.cli import CommandLine


def _pick(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def _training(args: Namespace, *names: str) -> dict[str, Any]:
    return _pick(args, "preset", "config", "overrides", *names)


def _reading(args: Namespace, *names: str) -> dict[str, Any]:
    return _pick(args, "path", "checkpoint", "weights", *names)


def _configure(args: Namespace) -> Any:
    return mdn_jax.train_config(**_training(args))


def _add_allow_code(parser: ArgumentParser) -> None:
    parser.add_argument("--allow-code", action="store_true", help="import the module:factory that the model names")


def _command_line() -> CommandLine:
    cli = CommandLine("mdn-jax", "Amortised Bayesian inference: from a simulator or a table to a calibrated posterior.")

    cli.add_training(
        "train",
        _configure,
        lambda args: mdn_jax.train(**_training(args, "out")),
        "learn a posterior from data.task=NAME, or from data.source=FILE data.parameters=[a,b]",
    )

    parser = cli.add_training(
        "simulate",
        _configure,
        lambda args: mdn_jax.simulate(**_training(args, "out", "workers", "shard")),
        "run a slow simulator into a folder that train and eval read",
    )
    parser.add_argument("--workers", type=int, default=1, help="processes (default: 1); 0 simulates in this one")
    parser.add_argument("--shard", metavar="I/N", default="0/1", help="do every N-th chunk, from number I = 0...N−1")

    names = "observations", "out", "draws", "seed", "summary_out", "plot", "overrides", "allow_code"
    parser = cli.add_reading(
        "infer", lambda args: mdn_jax.infer(**_reading(args, *names)), "draw parameters for observations, and summarise"
    )
    parser.add_argument("--observations", metavar="FILE", type=Path, required=True, help="a CSV, or an NPZ with x")
    parser.add_argument("--out", metavar="FILE", help="the draws, as .csv, .npz or ArviZ's .nc")
    parser.add_argument("--draws", type=int, default=4000, help="per observation (default: 4000)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--summary", dest="summary_out", metavar="FILE", help="the summary table, as .csv")
    parser.add_argument("--plot", metavar="FILE", help="a corner plot of the first observation, as .png")
    _add_allow_code(parser)

    parser = cli.add_reading(
        "eval",
        lambda args: mdn_jax.evaluate(**_reading(args, "overrides", "plots", "allow_code")),
        "test calibration (SBC, coverage, TARP, C2ST, log density), as JSON with a verdict",
    )
    parser.add_argument("--plots", metavar="FOLDER", help="write the corner plot, the ranks and the coverage here")
    _add_allow_code(parser)

    parser = cli.add_reading(
        "export",
        lambda args: mdn_jax.export(**_reading(args, "out")),
        "write weights and config for sharing",
        overrides=False,
    )
    parser.add_argument("--out", metavar="FOLDER", required=True)

    parser = cli.add(
        "import",
        lambda args: mdn_jax.import_original(**_pick(args, "run_dir", "out", "statistics", "names")),
        "convert a run of the original project to an export",
    )
    parser.add_argument("run_dir", metavar="RUN", help="the folder that holds post_mdn")
    parser.add_argument("--out", metavar="FOLDER", required=True)
    parser.add_argument("--statistics", metavar="FILE", help="an .npz with the x_mean and x_std that its script used")
    parser.add_argument("--names", metavar="A,B", type=lambda text: text.split(","), help="of the parameters")

    cli.add_presets(Path(__file__).with_name("presets"))
    return cli


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The summary holds names in any script.
    return _command_line().main(argv)


if __name__ == "__main__":
    sys.exit(main())
