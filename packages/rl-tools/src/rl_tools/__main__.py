"""The `rl-tools` command. Each verb is one Python call."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import rl_tools
from trainkeel.cli import CommandLine, Handler

TRAINING, READING = ("preset", "config", "overrides"), ("path", "checkpoint", "weights")


def _call(function: str, *names: str) -> Handler:
    def handler(args: Namespace) -> Any:
        with redirect_stdout(sys.stderr):  # What an environment prints is no part of the result.
            return getattr(rl_tools, function)(**{name: getattr(args, name) for name in names})

    return handler


def _add_allow_code(parser: ArgumentParser) -> None:
    parser.add_argument("--allow-code", action="store_true", help="import the environment's code that the run names")


def _command_line() -> CommandLine:
    cli = CommandLine("rl-tools", "World-model agents: DreamerV3 and R2-Dreamer.")
    cli.add_training("train", _call("train_config", *TRAINING), _call("train", "out", *TRAINING), "train an agent")

    summary = "score an agent on new episodes, as JSON"
    _add_allow_code(cli.add_reading("eval", _call("evaluate", *READING, "overrides", "allow_code"), summary))

    names: tuple[str, ...] = *READING, "video", "episodes", "overrides", "allow_code"
    parser = cli.add_reading("play", _call("play", *names), "play episodes, and film them")
    parser.add_argument("--video", metavar="FILE", help="a .gif or an .mp4")
    parser.add_argument("--episodes", type=int, default=1)
    _add_allow_code(parser)

    summary = "write weights, config and spaces for sharing"
    parser = cli.add_reading("export", _call("export", *READING, "out"), summary, overrides=False)
    parser.add_argument("--out", metavar="FOLDER", required=True)

    names = "checkpoint", "out", "config", "spaces", "overrides"
    parser = cli.add("import", _call("import_original", *names), "convert a run of the original to an export")
    parser.add_argument("checkpoint", metavar="RUN", help="its folder, or its latest.pt")
    parser.add_argument("--out", metavar="FOLDER", required=True)
    parser.add_argument("--config", metavar="FILE", help="default: .hydra/config.yaml beside latest.pt")
    parser.add_argument("--spaces", metavar="FILE", help="the spaces as JSON, so that no environment need be made")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as env.id=my_module:Env-v0")

    cli.add_presets(Path(__file__).with_name("presets"))
    return cli


def main(argv: Sequence[str] | None = None) -> int:
    return _command_line().main(argv)


if __name__ == "__main__":
    sys.exit(main())
