"""The `rl-tools` command. Each verb is one Python call."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import rl_tools
from trainkeel.commands import TRAINING, CommandLine, add_allow_code, add_import_paths, add_overrides, calling

_call = partial(calling, rl_tools)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one verb and return its exit status."""
    cli = CommandLine("rl-tools", "World-model agents: DreamerV3 and R2-Dreamer.")
    cli.add_training("train", _call("train_config", TRAINING), _call("train"), "train an agent")

    add_allow_code(cli.add_reading("eval", _call("evaluate"), "score an agent on new episodes, as JSON"))

    parser = cli.add_reading("play", _call("play"), "play episodes, and record a video of them")
    parser.add_argument("--video", metavar="FILE", help="the video to write, a .gif or an .mp4")
    parser.add_argument("--episodes", type=int, default=1, help="how many episodes to play")
    add_allow_code(parser)

    cli.add_export(_call("export"))

    parser = cli.add("import", _call("import_original"), "convert a run of the original to an export")
    add_import_paths(parser, "RUN", "its folder, or its latest.pt")
    parser.add_argument("--config", metavar="FILE", help="default: .hydra/config.yaml beside latest.pt")
    parser.add_argument("--spaces", metavar="FILE", help="the spaces as JSON, to avoid making the environment")
    add_overrides(parser, "such as env.id=my_module:Env-v0")

    cli.add_presets(Path(__file__).with_name("presets"))
    return cli.main(argv)


if __name__ == "__main__":
    sys.exit(main())
