"""The `rl-tools` command. Each verb is one Python call."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import rl_tools
from trainkeel.commands import (
    TRAINING,
    CommandLine,
    add_allow_code,
    add_checkpoint,
    add_config_files,
    add_import_paths,
    add_overrides,
    add_weights,
    calling,
)

_call = partial(calling, rl_tools)


def _collect(args: Namespace) -> Any:
    # DIR is optional, so argparse takes the first override for it.
    if args.path and "=" in args.path and not Path(args.path).exists():
        args.path, args.overrides = None, [args.path, *args.overrides]
    return _call("collect")(args)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one verb and return its exit status."""
    cli = CommandLine("rl-tools", "World-model agents: DreamerV3 and R2-Dreamer.")
    cli.add_training("train", _call("train_config", TRAINING), _call("train"), "train an agent")

    add_allow_code(cli.add_reading("eval", _call("evaluate"), "score an agent on new episodes, as JSON"))

    parser = cli.add_reading("play", _call("play"), "play episodes, and record a video of them")
    parser.add_argument("--video", metavar="FILE", help="the video to write, a .gif or an .mp4")
    parser.add_argument("--episodes", type=int, default=1, help="how many episodes to play")
    add_allow_code(parser)

    parser = cli.add("collect", _collect, "record episodes of an agent or of your own policy, for data.source")
    parser.add_argument("path", metavar="DIR", nargs="?", help="a trained agent; leave it out with --policy")
    parser.add_argument("--out", metavar="FILE", required=True, help="the .npz file to write")
    parser.add_argument("--policy", metavar="NAME", help="module:function, from an observation to an action, or random")
    parser.add_argument("--episodes", type=int, default=10, help="how many episodes to record (default: 10)")
    parser.add_argument("--preset", metavar="NAME", help="with --policy: take the environment from this preset")
    add_config_files(parser, "with --policy: take the environment from this YAML file")
    add_weights(add_checkpoint(parser), "the only weights that an agent has")
    add_overrides(add_allow_code(parser), "such as env.id=MountainCar-v0")

    parser = cli.add_export(_call("export"))
    parser.add_argument("--onnx", action="store_true", help="add policy.onnx, which runs without torch")

    parser = cli.add("import", _call("import_original"), "convert a run of the original to an export")
    add_import_paths(parser, "RUN", "its folder, or its latest.pt")
    parser.add_argument("--config", metavar="FILE", help="default: .hydra/config.yaml beside latest.pt")
    parser.add_argument("--spaces", metavar="FILE", help="the spaces as JSON, to avoid making the environment")
    add_overrides(parser, "such as env.id=my_module:Env-v0")

    cli.add_presets(Path(__file__).with_name("presets"))
    return cli.main(argv)


if __name__ == "__main__":
    sys.exit(main())
