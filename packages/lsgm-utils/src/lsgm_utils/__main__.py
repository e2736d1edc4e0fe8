"""The `lsgm-utils` command. Each verb is one Python call of the same name."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lsgm_utils as lsgm
from trainkeel.cli import CommandLine

TRAINING = ("preset", "config", "overrides")
READING = ("path", "checkpoint", "weights")


def _pick(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def _prior_config(args: Namespace) -> Any:
    if args.source is None:
        return lsgm.prior_config(**_pick(args, *TRAINING))
    from lsgm_utils.training.origin import resolve_request

    return resolve_request(args.source, args.out, **_pick(args, *TRAINING)).config


def _allow_code(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument("--allow-code", action="store_true", help="import the networks that the model names")
    return parser


def _command_line() -> CommandLine:
    cli = CommandLine("lsgm-utils", "A hierarchical VAE with a score-based latent prior.")

    def add_reading(name: str, call: str, summary: str, *options: str) -> ArgumentParser:
        names = *READING, "overrides", "allow_code", *options
        return _allow_code(cli.add_reading(name, lambda args: getattr(lsgm, call)(**_pick(args, *names)), summary))

    cli.add_training(
        "train",
        lambda args: lsgm.train_config(**_pick(args, *TRAINING)),
        lambda args: lsgm.train(args.out, **_pick(args, *TRAINING)),
        "train a VAE",
    )
    parser = cli.add_training(
        "train-prior",
        _prior_config,
        lambda args: lsgm.train_prior(args.source, args.out, **_pick(args, *TRAINING, "allow_code")),
        "train a score-based prior on latents",
    )
    sources = "a VAE's run or export, a diffusers autoencoder's folder, a module:factory, or latents as .npy or .npz"
    _allow_code(parser).add_argument("--from", dest="source", metavar="SOURCE", help=sources)

    parser = add_reading("sample", "sample", "draw new images", "n", "out", "seed", "temperature")
    parser.add_argument("--n", type=int, default=64, help="how many (default: 64)")
    parser.add_argument("--out", metavar="FILE", required=True, help="a .png grid or an .npz")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--temperature", type=float, help="below 1, samples are more typical")

    parser = add_reading("reconstruct", "reconstruct", "pass images through the VAE", "out", "source", "split", "n")
    parser.add_argument("--out", metavar="FILE", required=True, help="a .png of pairs, or an .npz")
    parser.add_argument("--n", type=int, help="at most so many (default: 32 for a .png, else all)")
    parser.add_argument("--source", help="images of any kind that data.source takes; default: the model's own")
    splits = ["train", "validation", "test", "all"]
    parser.add_argument("--split", choices=splits, help="default: all of another source, else test")

    parser = add_reading("eval", "evaluate", "score a model, as JSON", "split")
    parser.add_argument("--split", default="test", choices=["test", "validation"])

    summary = "write weights and config for sharing"
    parser = cli.add_reading("export", lambda args: lsgm.export(**_pick(args, *READING, "out")), summary, False)
    parser.add_argument("--out", metavar="FOLDER", required=True)

    summary, names = "convert a checkpoint of the original to an export", ("path", "out", "weights", "overrides")
    parser = cli.add("import", lambda args: lsgm.import_original(**_pick(args, *names)), summary)
    parser.add_argument("path", metavar="FILE", help="such as checkpoint.pt or checkpoint_fid.pt")
    parser.add_argument("--out", metavar="FOLDER", required=True)
    parser.add_argument("--weights", default="auto", choices=["auto", "ema", "raw"], help="auto: the prior's EMA")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as data.source=FOLDER")

    cli.add_presets(Path(__file__).with_name("presets"))
    return cli


def main(argv: Sequence[str] | None = None) -> int:
    return _command_line().main(argv)


if __name__ == "__main__":
    sys.exit(main())
