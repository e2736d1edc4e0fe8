"""The `layered-flux` command. Each verb is one Python call."""

import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import layered_flux as lf
from trainkeel.cli import CommandLine


def _pick(args: Namespace, names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names.split()}


def _decompose(args: Namespace) -> dict[str, Any]:
    names = "source model out boxes prompt formats proposer seed box_size image_dir start end offload checkpoint"
    results = lf.decompose(**_pick(args, f"{names} overrides"))
    args.status = 1 if results["failed"] else 0
    return results


def _add_offload(parser: ArgumentParser) -> None:
    parser.add_argument("--offload", action="store_true", help="keep FLUX's weights in the host's memory")


def _add_fid(parser: ArgumentParser) -> None:
    parser.add_argument("--features", metavar="NAME", help="also compute FID, with inception, timm/NAME or a hub id")
    parser.add_argument("--feature-weights", metavar="FILE", help="that network's weights, in place of a download")


def _command_line() -> CommandLine:
    cli = CommandLine("layered-flux", "Splits a flat design into RGBA layers.")
    training = "preset config overrides"

    parser = cli.add("decompose", _decompose, "split pictures into layers")
    parser.add_argument("source", metavar="INPUT", help="an image, a folder, or a JSONL file of requests")
    parser.add_argument("--model", metavar="DIR", required=True, help="a run folder, a checkpoint or an export")
    parser.add_argument("--out", metavar="DIR", required=True, help="gets one folder for each picture")
    parser.add_argument("--boxes", metavar="FILE", help="JSON: [x0, y0, x1, y1] or {box, name} a layer, bottom first")
    parser.add_argument("--prompt", metavar="TEXT", help="a caption, for FLUX models")
    parser.add_argument("--format", dest="formats", metavar="LIST", default="png", help="any of png,psd,ora")
    parser.add_argument("--proposer", metavar="MODULE:FUNCTION", help="your own way to find boxes")
    parser.add_argument("--seed", type=int, help="default: the model's run.seed")
    parser.add_argument("--box-size", metavar="N", type=int, help="the boxes are for an N×N canvas, not the picture")
    parser.add_argument("--image-dir", metavar="DIR", help="where a JSONL file's images are; default: beside it")
    parser.add_argument("--start", metavar="N", type=int, default=1, help="the first request to do, from 1")
    parser.add_argument("--end", metavar="N", type=int, help="the last one")
    parser.add_argument("--checkpoint", default="best", help="best (the default), last or a step")
    _add_offload(parser)
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as sampling.steps=14")

    cli.add_training(
        "train",
        lambda args: lf.train_config(**_pick(args, training)),
        lambda args: lf.train(args.out, **_pick(args, training)),
        "train a pixel model, or fine-tune FLUX",
    )

    parser = cli.add("synth", lambda args: lf.synth(**_pick(args, f"out n start sheet {training}")), "make designs")
    parser.add_argument("--out", metavar="DIR", required=True, help="gets one sample folder for each design")
    parser.add_argument("--n", type=int, help="how many (default: synth.count)")
    parser.add_argument("--start", metavar="INDEX", type=int, default=0, help="of the first (default: 0)")
    parser.add_argument("--sheet", metavar="FILE", help="also show the first few in this .png")
    parser.add_argument("--preset", metavar="NAME", help="make the kind of design that it trains on")
    parser.add_argument("--config", metavar="FILE", action="append", default=[], help="YAML; later files win")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as synth.art=FOLDER")

    reading, fid = "path checkpoint weights", "features feature_weights"
    parser = cli.add_reading(
        "eval",
        lambda args: lf.evaluate_model(**_pick(args, f"{reading} {fid} offload overrides")),
        "score a model beside the baselines, as JSON",
    )
    _add_fid(parser)
    _add_offload(parser)

    parser = cli.add(
        "score",
        lambda args: lf.evaluate(**_pick(args, f"truth_dir predicted_dir {fid}")),
        "score result folders beside the baselines, as JSON",
    )
    parser.add_argument("truth_dir", metavar="TRUTH", help="layered designs")
    parser.add_argument("predicted_dir", metavar="RESULTS", help="a folder of the same name for each")
    _add_fid(parser)

    parser = cli.add_reading(
        "export",
        lambda args: lf.export(**_pick(args, f"{reading} out")),
        "write the trained weights and config for sharing",
        overrides=False,
    )
    parser.add_argument("--out", metavar="FOLDER", required=True)

    parser = cli.add(
        "import",
        lambda args: lf.import_original(args.config, args.out),
        "convert CLD or SynLayers weights to an export",
    )
    parser.add_argument("config", metavar="FILE", help="the original's infer.yaml")
    parser.add_argument("--out", metavar="FOLDER", required=True)

    cli.add_presets(Path(__file__).with_name("presets"))
    return cli


def main(argv: Sequence[str] | None = None) -> int:
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's. Ours is lower, and refuses them.
    return _command_line().main(argv)


if __name__ == "__main__":
    sys.exit(main())
