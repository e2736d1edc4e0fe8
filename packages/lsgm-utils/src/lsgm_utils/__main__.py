"""The `lsgm-utils` command. Each verb is one Python call."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import lsgm_utils as lsgm
from trainkeel.commands import (
    TRAINING,
    CommandLine,
    add_allow_code,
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
    add_inpaint_flags,
    add_reconstruct_flags,
    add_sample_flags,
    add_score_flags,
)

_call = partial(calling, lsgm)


def _prior_config(args: Namespace) -> Any:
    """Resolve the config that `train-prior --print-config` shows, with the keys that it inherits from `--from`."""
    if args.source is None:
        return _call("prior_config", TRAINING)(args)
    from lsgm_utils.training.origin import resolve_request

    request = resolve_request(args.source, args.out, args.preset, args.config, args.overrides, args.allow_code)
    return request.config


def _add_guidance(parser: ArgumentParser) -> None:
    parser.add_argument("--guidance", metavar="S", type=float, help="the scale of guidance; 1 is none")
    parser.add_argument("--guide", metavar="DIR", help="a weaker prior on the same latents, for autoguidance")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one verb and return its exit status."""
    cli = CommandLine("lsgm-utils", "A hierarchical VAE with a score-based latent prior.")

    cli.add_training("train", _call("train_config", TRAINING), _call("train"), "train a VAE")
    parser = cli.add_training("train-prior", _prior_config, _call("train_prior"), "train a score-based latent prior")
    sources = "a VAE's run or export, a diffusers autoencoder's folder, a module:factory, or latents as .npy or .npz"
    add_allow_code(parser).add_argument("--from", dest="source", metavar="SOURCE", help=sources)

    parser = add_allow_code(cli.add_reading("sample", _call("sample"), "draw new images"))
    _add_guidance(add_class_flag(add_sample_flags(parser)))
    parser.add_argument("--vectors", metavar="FILE", help="an .npy or .npz of the vectors to condition on")
    parser.add_argument("--temperature", type=float, help="below 1, samples are more typical")

    parser = cli.add_reading("reconstruct", _call("reconstruct"), "pass images through the VAE")
    add_full_size(add_reconstruct_flags(parser))
    add_encode_flags(cli.add_reading("encode", _call("encode"), "write the latents of whole pictures"))
    add_decode_flags(cli.add_reading("decode", _call("decode"), "turn latents back into pictures"))
    add_inpaint_flags(cli.add_reading("inpaint", _call("inpaint"), "fill the masked part of pictures"))
    add_score_flags(cli.add_reading("score", _call("score"), "say how unusual each image is"))

    _add_guidance(add_eval_split(add_allow_code(cli.add_reading("eval", _call("evaluate"), "score a model, as JSON"))))

    cli.add_export(_call("export"))

    parser = cli.add("import", _call("import_original"), "convert a checkpoint of the original to an export")
    add_import_paths(parser, "FILE", "such as checkpoint.pt or checkpoint_fid.pt")
    add_weights(parser, "the prior's EMA")
    add_overrides(parser, "such as data.source=FOLDER")

    cli.add_presets(Path(__file__).with_name("presets"))
    return cli.main(argv)


if __name__ == "__main__":
    sys.exit(main())
