"""The `import` command, which converts a run of the original R2-Dreamer code to an export."""

from contextlib import closing
from pathlib import Path
from typing import Any

from gymnasium import Space

from rl_tools.config import PRESETS, TrainConfig
from rl_tools.envs.pool import Pool
from rl_tools.original.checkpoints import load_original
from rl_tools.original.hydra import HydraConfig
from rl_tools.spaces.trees import build_space
from rl_tools.stored import describe
from trainkeel.checkpoints import write_export
from trainkeel.config import Overrides, load_config, named_keys, to_dict
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output, read_json
from trainkeel.scopes import restores_settings

# The original's name for each suite, and the preset that makes its environments.
SUITES = {
    "dmc": "dmc-state",
    "atari": "atari100k",
    "crafter": "crafter",
    "metaworld": "metaworld",
    "memorymaze": "memory-maze",
}
UNKNOWN = "<unknown>"


@restores_settings
def import_original(
    path: PathLike,
    out: PathLike,
    *,
    config: PathLike | None = None,
    spaces: PathLike | tuple[Space[Any], Space[Any]] | None = None,
    overrides: Overrides = (),
) -> Path:
    """Convert a run of the original R2-Dreamer code to an export.

    Args:
        path: The run's folder, or its `latest.pt`.
        out: The folder to write.
        config: The run's config. The default is `.hydra/config.yaml`, or else `config.yaml`, beside the checkpoint.
        spaces: The observation and action spaces, or a JSON file that describes them. By default they are read from
            a new environment.
        overrides: `env.` and `eval.` keys, such as the `env.id` of an environment that is in none of the suites.

    Returns:
        The path of the export.

    Raises:
        UserError: If a file is missing or unsafe, the config is not supported, or the weights do not fit the spaces.
    """
    check_output(out, folder=True, inputs=[path, config, spaces])
    weights = Path(path) / "latest.pt" if Path(path).is_dir() else Path(path)
    if not weights.is_file():
        raise UserError(f"{weights} does not exist")
    beside = (weights.parent / name for name in (".hydra/config.yaml", "config.yaml"))
    config = config or next(filter(Path.is_file, beside), None)
    if config is None:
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
    """Return the config layers that name the run's environment in our suites."""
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
    """Return the observation and action spaces from the argument, its JSON file, or the environment."""
    if given is None:
        with closing(Pool(config.env, 1)) as pool:
            return pool.info.observation_space, pool.info.action_space
    if isinstance(given, tuple):
        return given
    described = read_json(given)
    if not isinstance(described, dict) or not {"observation", "action"} <= described.keys():
        raise UserError(f"{given}: expected an object with the keys observation and action")
    try:
        return build_space(described["observation"]), build_space(described["action"])
    except UserError as error:
        raise UserError(f"{given}: {error}") from error
