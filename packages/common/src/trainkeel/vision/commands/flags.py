"""The flags that the image packages' commands share. Each function adds to a parser and returns that parser."""

from argparse import ArgumentParser

from trainkeel.commands.flags import add_allow_code, add_count, add_seed


def add_sample_flags(parser: ArgumentParser) -> ArgumentParser:
    """Add `--count`, `--out` and `--seed` to a `sample` command."""
    add_count(parser, "how many images to draw (default: 64)", 64)
    parser.add_argument("--out", metavar="FILE", required=True, help="a .png grid or an .npz")
    return add_seed(parser)


def add_class_flag(parser: ArgumentParser) -> ArgumentParser:
    """Add `--class` to a `sample` command."""
    parser.add_argument("--class", dest="classes", metavar="C", action="append", help="a name or a number; repeatable")
    return parser


def add_reconstruct_flags(parser: ArgumentParser) -> ArgumentParser:
    """Add `--out`, `--count`, `--source`, `--split` and `--allow-code` to a `reconstruct` command."""
    parser.add_argument("--out", metavar="FILE", required=True, help="a .png of pairs, or an .npz")
    add_count(parser, "the most images to use (default: 32 for a .png, else all)")
    return add_image_source(parser, "test")


def add_full_size(parser: ArgumentParser) -> ArgumentParser:
    """Add `--full-size` to a `reconstruct` or an `inpaint` command."""
    parser.add_argument("--full-size", action="store_true", help="keep each picture's size; --out is then a folder")
    return parser


def add_encode_flags(parser: ArgumentParser) -> ArgumentParser:
    """Add `--out`, `--source`, `--split` and `--allow-code` to an `encode` command."""
    parser.add_argument("--out", metavar="FOLDER", required=True, help="a new folder, for one .npz for each picture")
    return add_image_source(parser, "test")


def add_decode_flags(parser: ArgumentParser) -> ArgumentParser:
    """Add `--source`, `--out` and `--allow-code` to a `decode` command."""
    parser.add_argument("--source", metavar="CODES", required=True, help="a file of codes, or a folder of them")
    parser.add_argument("--out", metavar="FOLDER", required=True, help="a new folder for the pictures")
    return add_allow_code(parser)


def add_inpaint_flags(parser: ArgumentParser) -> ArgumentParser:
    """Add the flags of an `inpaint` command."""
    masks = "a picture that is white where to fill, a folder with one for each picture, or top, bottom, left or right"
    parser.add_argument("--mask", required=True, help=masks)
    parser.add_argument("--out", metavar="FILE", required=True, help="a .png with a row for each picture, or an .npz")
    parser.add_argument("--completions", metavar="K", type=int, default=4, help="for each picture (default: 4)")
    add_count(parser, "the most pictures to use (default: 16 for a .png, else all)")
    return add_image_source(add_seed(add_full_size(parser)), "test")


def add_score_flags(parser: ArgumentParser) -> ArgumentParser:
    """Add the flags of a `score` command."""
    parser.add_argument("--out", metavar="FILE", required=True, help="a .csv; FILE-unusual.png is written beside it")
    parser.add_argument("--reference", help="ordinary images that the model has not seen; default: its held-out ones")
    return add_image_source(parser, "test")


def add_image_source(parser: ArgumentParser, default_split: str) -> ArgumentParser:
    """Add `--source` and `--split`, which choose the images that a command reads, and `--allow-code`."""
    parser.add_argument("--source", help="images of any kind that data.source takes; default: the model's own")
    splits = ["train", "validation", "test", "all"]
    parser.add_argument("--split", choices=splits, help=f"default: all with --source, else {default_split}")
    return add_allow_code(parser)


def add_eval_split(parser: ArgumentParser) -> ArgumentParser:
    """Add `--split` to an `eval` command."""
    parser.add_argument("--split", default="test", choices=["test", "validation"], help="the images to score on")
    return parser
