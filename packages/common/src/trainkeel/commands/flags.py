"""The flags that several packages' commands share. Each function adds to a parser and returns that parser."""

from argparse import ArgumentParser


def add_overrides(parser: ArgumentParser, description: str) -> ArgumentParser:
    """Add any number of positional `key=value` arguments, as `overrides`."""
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=description)
    return parser


def add_config_files(parser: ArgumentParser, description: str = "a YAML file; later files win") -> ArgumentParser:
    """Add `--config FILE`, which may be repeated."""
    parser.add_argument("--config", metavar="FILE", action="append", default=[], help=description)
    return parser


def add_checkpoint(parser: ArgumentParser) -> ArgumentParser:
    """Add `--checkpoint`, which picks one of a run's checkpoints."""
    parser.add_argument("--checkpoint", default="best", help="best (the default), last or a step")
    return parser


def add_weights(parser: ArgumentParser, auto: str, flag: str = "--weights") -> ArgumentParser:
    """Add the choice between EMA and raw weights. `auto` tells the user what the default picks."""
    parser.add_argument(flag, default="auto", choices=["auto", "ema", "raw"], help=f"auto: {auto}")
    return parser


def add_count(parser: ArgumentParser, description: str, default: int | None = None) -> ArgumentParser:
    """Add `--count`, as `n`. Its twin `--n` fails under torchrun, which takes it for an abbreviation of its own."""
    parser.add_argument("--count", "--n", dest="n", metavar="N", type=int, default=default, help=description)
    return parser


def add_seed(parser: ArgumentParser) -> ArgumentParser:
    """Add `--seed`, with the default 0."""
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default: 0)")
    return parser


def add_allow_code(parser: ArgumentParser) -> ArgumentParser:
    """Add `--allow-code`, without which the code that a stored config names is not imported."""
    parser.add_argument("--allow-code", action="store_true", help="import the code that the model's config names")
    return parser


def add_import_paths(parser: ArgumentParser, metavar: str, description: str) -> ArgumentParser:
    """Add the arguments of every `import` command: the original's files, as `path`, and `--out`."""
    parser.add_argument("path", metavar=metavar, help=description)
    parser.add_argument("--out", metavar="FOLDER", required=True, help="the export to write")
    return parser
