"""The `tokenizer-train` command line. Each verb calls one function of `commands/`."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tokenizer_train as tt
from trainkeel.commands import (
    TRAINING,
    CommandLine,
    add_allow_code,
    add_config_files,
    add_import_paths,
    add_overrides,
    add_weights,
    calling,
)
from trainkeel.vision.commands import (
    add_class_flag,
    add_decode_flags,
    add_encode_flags,
    add_eval_split,
    add_full_size,
    add_image_source,
    add_inpaint_flags,
    add_reconstruct_flags,
    add_sample_flags,
    add_score_flags,
)

_call = partial(calling, tt)

SETTING = "a sampling shorthand such as oc:10:1.5, sc:0.7:3.75:0.2 or nt:0.85, or unguided"


def _prior_config(args: Namespace) -> Any:
    """Return the config that `train-prior --print-config` shows. With `--from`, it inherits from the tokenizer."""
    if args.source is None:
        return _call("prior_config", TRAINING)(args)
    from tokenizer_train.commands.train_prior import resolve_prior

    _, _, config = resolve_prior(args.source, args.out, args.preset, args.config, args.overrides)
    return config


def main(argv: Sequence[str] | None = None) -> int:
    """Run one verb and return its exit status."""
    cli = CommandLine("tokenizer-train", "Image tokenizers and their autoregressive prior.")

    cli.add_training("train", _call("train_config", TRAINING), _call("train"), "train a tokenizer")
    parser = cli.add_training("train-prior", _prior_config, _call("train_prior"), "train a prior on tokens")
    add_allow_code(parser).add_argument("--from", dest="source", metavar="DIR", help="the tokenizer's run or export")

    parser = cli.add_reading("sample", _call("sample"), "sample new images")
    add_allow_code(add_sample_flags(parser))
    add_class_flag(parser)
    parser.add_argument("--setting", help=SETTING)
    parser.add_argument("--variations", metavar="K", type=int, default=1, help="K images in a row share a prologue")

    parser = cli.add_reading("reconstruct", _call("reconstruct"), "pass images through a tokenizer")
    add_full_size(add_reconstruct_flags(parser))
    add_encode_flags(cli.add_reading("encode", _call("encode"), "write the tokens of whole pictures"))
    add_decode_flags(cli.add_reading("decode", _call("decode"), "turn tokens back into pictures"))
    add_inpaint_flags(cli.add_reading("inpaint", _call("inpaint"), "fill the masked part of pictures"))
    add_score_flags(cli.add_reading("score", _call("score"), "say how unusual each image is"))

    parser = cli.add_reading("tokenize", _call("tokenize"), "write a token file")
    parser.add_argument("--out", metavar="FILE", required=True, help="the .npz to write")
    parser.add_argument("--crops", default="center", choices=["center", "flip", "random", "ten"])
    add_image_source(parser, "train")

    parser = add_eval_split(add_allow_code(cli.add_reading("eval", _call("evaluate"), "score a model, as JSON")))
    parser.add_argument("--setting", help=SETTING)

    parser = cli.add("fid", _call("fid"), "compare two sets of images, as JSON")
    parser.add_argument("a", metavar="A", help="the samples: a folder, an .npz or cached statistics")
    parser.add_argument("b", metavar="B", help="the reference, in any of the same forms")
    networks = "inception (the default), inception-pytorch-fid, timm/NAME or a hub id"
    parser.add_argument("--features", default="inception", help=networks)
    parser.add_argument("--feature-weights", metavar="FILE", help="the network's weights, in place of a download")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--image-size", type=int, help="crop images of mixed sizes to this")
    parser.add_argument("--save-statistics", metavar="FILE", help="cache B's statistics in this .npz")

    cli.add_export(_call("export"))

    parser = cli.add("import", _call("import_original"), "convert the original's checkpoint folders to an export")
    add_import_paths(parser, "TOKENIZER", "the tokenizer's folder, or hf://Zyriix/prologue/FOLDER")
    parser.add_argument("--prior", metavar="FOLDER", help="the prior's folder, local or on the hub")
    parser.add_argument("--preset", metavar="NAME", help="default: the one of a released folder's name")
    add_config_files(parser, "the YAML it was trained with")
    add_weights(parser, "as published")
    add_weights(parser, "as published", "--prior-weights")
    add_overrides(parser, "changes to the config")

    cli.add_presets(Path(__file__).with_name("presets"))
    return cli.main(argv)


if __name__ == "__main__":
    sys.exit(main())
