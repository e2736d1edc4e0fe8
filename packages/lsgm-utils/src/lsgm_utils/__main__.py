"""The `lsgm-utils` command. Each verb is one Python call of the same name."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import lsgm_utils as lsgm
from trainkeel.commands import TRAINING, CommandLine, add_allow_code, calling

_call = partial(calling, lsgm)


def _prior_config(args: Namespace) -> Any:
    if args.source is None:
        return _call("prior_config", TRAINING)(args)
    from lsgm_utils.training.origin import resolve_request

    return resolve_request(
        args.source, args.out, args.preset, args.config, args.overrides, allow_code=args.allow_code
    ).config


def _command_line() -> CommandLine:
    cli = CommandLine("lsgm-utils", "A hierarchical VAE with a score-based latent prior.")

    cli.add_training("train", _call("train_config", TRAINING), _call("train"), "train a VAE")
    parser = cli.add_training("train-prior", _prior_config, _call("train_prior"), "train a score-based latent prior")
    sources = "a VAE's run or export, a diffusers autoencoder's folder, a module:factory, or latents as .npy or .npz"
    add_allow_code(parser).add_argument("--from", dest="source", metavar="SOURCE", help=sources)

    parser = add_allow_code(cli.add_reading("sample", _call("sample"), "draw new images"))
    parser.add_argument("--n", type=int, default=64, help="how many (default: 64)")
    parser.add_argument("--out", metavar="FILE", required=True, help="a .png grid or an .npz")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--temperature", type=float, help="below 1, samples are more typical")

    parser = add_allow_code(cli.add_reading("reconstruct", _call("reconstruct"), "pass images through the VAE"))
    parser.add_argument("--out", metavar="FILE", required=True, help="a .png of pairs, or an .npz")
    parser.add_argument("--n", type=int, help="at most so many (default: 32 for a .png, else all)")
    parser.add_argument("--source", help="images of any kind that data.source takes; default: the model's own")
    splits = ["train", "validation", "test", "all"]
    parser.add_argument("--split", choices=splits, help="default: all of another source, else test")

    parser = add_allow_code(cli.add_reading("eval", _call("evaluate"), "score a model, as JSON"))
    parser.add_argument("--split", default="test", choices=["test", "validation"])

    cli.add_export(_call("export"))

    parser = cli.add("import", _call("import_original"), "convert a checkpoint of the original to an export")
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
