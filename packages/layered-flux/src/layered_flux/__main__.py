"""The `layered-flux` command. Each verb is one Python call."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import layered_flux as lf
from trainkeel.commands import (
    TRAINING,
    CommandLine,
    add_allow_code,
    add_checkpoint,
    add_config_files,
    add_count,
    add_import_paths,
    add_overrides,
    calling,
)

_call = partial(calling, lf)


def _decompose(args: Namespace) -> dict[str, Any]:
    """Run `decompose`, and exit with status 1 if any picture failed."""
    results: dict[str, Any] = _call("decompose")(args)
    args.status = 1 if results["failed"] else 0
    return results


def _add_first(parser: ArgumentParser, description: str, default: int) -> None:
    """Add `--first`. Its twin `--start` fails under torchrun, which takes it for an abbreviation of its own."""
    parser.add_argument("--first", "--start", dest="start", metavar="N", type=int, default=default, help=description)


def _add_offload(parser: ArgumentParser) -> None:
    parser.add_argument("--offload", action="store_true", help="keep FLUX's weights in CPU memory")


def _add_fid(parser: ArgumentParser) -> None:
    parser.add_argument("--features", metavar="NAME", help="also compute FID, with inception, timm/NAME or a hub id")
    parser.add_argument("--feature-weights", metavar="FILE", help="that network's weights, in place of a download")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one verb and return its exit status."""
    cli = CommandLine("layered-flux", "Splits a flat design into RGBA layers.")

    parser = cli.add("decompose", _decompose, "split pictures into layers")
    parser.add_argument("source", metavar="INPUT", help="an image, a folder, or a JSONL file of requests")
    parser.add_argument("--model", metavar="DIR", help="a run, a checkpoint or an export; default: built-in splitter")
    parser.add_argument("--out", metavar="DIR", required=True, help="where to write one folder for each picture")
    parser.add_argument("--boxes", metavar="FILE", help="JSON: [x0, y0, x1, y1] or {box, name, kind}, bottom first")
    parser.add_argument("--prompt", metavar="TEXT", help="a caption, for FLUX models")
    parser.add_argument("--format", dest="formats", metavar="LIST", default="png", help="any of png,psd,ora,svg")
    parser.add_argument("--proposer", metavar="MODULE:FUNCTION", help="your own function for finding boxes")
    parser.add_argument("--inpainter", metavar="MODULE:FACTORY", help="your own inpainter for the hidden parts")
    parser.add_argument("--ocr", action="store_true", help="name text layers by their words; needs the extra ocr")
    parser.add_argument("--seed", type=int, help="default: the model's run.seed")
    parser.add_argument("--box-size", metavar="N", type=int, help="the boxes are for an N×N canvas, not the picture")
    parser.add_argument("--image-dir", metavar="DIR", help="where a JSONL file's images are; default: beside it")
    _add_first(parser, "the first request to do, counted from 1", 1)
    parser.add_argument("--end", metavar="N", type=int, help="the last request to do")
    add_checkpoint(parser)
    _add_offload(parser)
    add_overrides(parser, "such as sampling.steps=14")

    summary = "train the poster splitter or a pixel model, or fine-tune FLUX"
    cli.add_training("train", _call("train_config", TRAINING), _call("train"), summary)

    parser = cli.add("synth", _call("synth"), "generate layered designs")
    parser.add_argument("--out", metavar="DIR", required=True, help="where to write one sample folder for each design")
    add_count(parser, "the number of designs (default: synth.count)")
    _add_first(parser, "the first design's index (default: 0)", 0)
    parser.add_argument("--sheet", metavar="FILE", help="also show the first few designs in this .png")
    parser.add_argument("--preset", metavar="NAME", help="generate the kind of design that this preset trains on")
    add_config_files(parser)
    add_overrides(parser, "such as synth.art=FOLDER")

    parser = cli.add_reading("eval", _call("evaluate_model"), "score a model beside the baselines, as JSON")
    add_allow_code(parser)
    _add_fid(parser)
    _add_offload(parser)

    parser = cli.add("score", _call("evaluate"), "score result folders beside the baselines, as JSON")
    parser.add_argument("truth_dir", metavar="TRUTH", help="the true layered designs")
    parser.add_argument("predicted_dir", metavar="RESULTS", help="holds a result folder named after each design")
    _add_fid(parser)

    cli.add_export(_call("export"))

    parser = cli.add("import", _call("import_original"), "convert CLD or SynLayers weights to an export")
    add_import_paths(parser, "FILE", "the original's infer.yaml")

    cli.add_presets(Path(__file__).with_name("presets"))
    return cli.main(argv)


if __name__ == "__main__":
    sys.exit(main())
