"""`import`: a run of the original as an export."""

from contextlib import closing
from pathlib import Path
from typing import Any

from gymnasium import Space

from rl_tools.config import TrainConfig
from rl_tools.configure import PRESETS
from rl_tools.envs.pool import Pool
from rl_tools.original.checkpoints import load_original
from rl_tools.original.hydra import HydraConfig
from rl_tools.spaces.trees import build_space
from rl_tools.stored import describe
from trainkeel.checkpoints import write_export
from trainkeel.config import Overrides, load_config, named_keys, to_dict
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output, read_json

# The original's name of a suite, and the preset that makes its environments.
SUITES = {
    "dmc": "dmc-state",
    "atari": "atari100k",
    "crafter": "crafter",
    "metaworld": "metaworld",
    "memorymaze": "memory-maze",
}
UNKNOWN = "<unknown>"


def import_original(
    path: PathLike,
    out: PathLike,
    *,
    config: PathLike | None = None,
    spaces: PathLike | tuple[Space[Any], Space[Any]] | None = None,
    overrides: Overrides = (),
) -> Path:
    """Convert the original's run folder, or its `latest.pt`, to an export in `out`.

    Args:
        config: By default `.hydra/config.yaml`, or else `config.yaml`, beside the checkpoint.
        spaces: The observation and action spaces, or a JSON file of them. By default the environment is made and asked.
        overrides: `env.` and `eval.` keys, for an environment that is in none of the suites.
    """
    check_output(out, folder=True, inputs=[path, config, spaces])
    weights = Path(path) / "latest.pt" if Path(path).is_dir() else Path(path)
    if not weights.is_file():
        raise UserError(f"{weights} does not exist")
    beside = (weights.parent / name for name in (".hydra/config.yaml", "config.yaml"))
    if (config := config or next((file for file in beside if file.is_file()), None)) is None:
        raise UserError(f"there is no .hydra/config.yaml beside {weights}; name it with --config")
    if idle := sorted(key for key in named_keys(overrides) if not key.startswith(("env.", "eval."))):
        raise UserError(f"{idle[0]} cannot change in this command; only env. and eval. keys can")
    hydra = HydraConfig(config)
    layers = [] if "env.id" in named_keys(overrides) else _environment(hydra)
    settings = load_config(TrainConfig, hydra.run_settings(), *layers, overrides=overrides)
    if settings.env.image_size:
        raise UserError("env.image_size cannot be set here: the original resizes nothing")
    if spaces is None and settings.env.id == UNKNOWN:
        raise UserError(f"{config}: env.task={hydra.get('env.task')} is in no known suite; give env.id=... or --spaces")
    agent = load_original(weights, config, *_spaces(spaces, settings))
    settings = load_config(TrainConfig, settings, to_dict(agent.config))
    return write_export(out, {"agent": agent}, step=0, config=to_dict(settings), info=describe(agent))


def _environment(hydra: HydraConfig) -> list[dict[str, Any]]:
    suite, _, task = str(hydra.get("env.task")).partition("_")
    if suite not in SUITES:
        return [{"env.id": UNKNOWN}]
    preset = PRESETS.layers(SUITES[suite], "train")[-1]["env"]
    env = {key: preset[key] for key in ("id", "log_info") if key in preset} | {"kwargs": {"task": task}}
    if suite == "dmc":
        env["kwargs"]["pixels"] = hydra["model.encoder.cnn_keys"] != "$^"
    if suite == "memorymaze":  # The original counts a repeat that it never applies.
        repeat = hydra["env.action_repeat"]
        env |= {"action_repeat": 1, **{key: hydra[f"env.{key}"] // repeat for key in ("time_limit", "steps")}}
    return [{"env": env}]


def _spaces(
    given: PathLike | tuple[Space[Any], Space[Any]] | None, config: TrainConfig
) -> tuple[Space[Any], Space[Any]]:
    if given is None:
        with closing(Pool(config.env, 1)) as pool:
            return pool.about.observation_space, pool.about.action_space
    if isinstance(given, tuple):
        return given
    about = read_json(given)
    if not isinstance(about, dict) or not {"observation", "action"} <= about.keys():
        raise UserError(f"{given}: expected an object with the keys observation and action")
    try:
        return build_space(about["observation"]), build_space(about["action"])
    except UserError as error:
        raise UserError(f"{given}: {error}") from error
