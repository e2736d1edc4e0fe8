"""Making a Gymnasium environment from the `env` keys."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym

from rl_tools.config import EnvConfig
from trainkeel.commands import PYTHON_OBJECT, call_factory, find_factory, is_factory, search_current_folder
from trainkeel.errors import UserError

Env = gym.Env[Any, Any]
EnvSource = Env | Callable[..., Env] | None  # What a Python call may give in place of env.id.


def with_source(config: EnvConfig, source: EnvSource) -> EnvConfig:
    """Return the config, adjusted for an environment that a Python call gave instead of `env.id`."""
    if source is None:
        return config
    if not isinstance(source, gym.Env) and not callable(source):
        raise UserError(f"env is a {type(source).__name__}; expected a gymnasium.Env or a function that makes one")
    return dataclasses.replace(config, id=PYTHON_OBJECT, single=config.single or isinstance(source, gym.Env))


def make_env(config: EnvConfig, source: EnvSource = None, render: bool = False) -> tuple[Env, bool]:
    """Return the wrapped environment, and whether it repeats actions itself."""
    kwargs, repeats = dict(config.kwargs), False
    if source is None and config.id == PYTHON_OBJECT:
        raise UserError("this agent's environment was a Python object; pass it as env=, or name one with env.id=")
    if source is None and config.id is None:
        raise UserError("this agent was trained without an environment; name one with env.id=, or pass it as env=")
    name = config.id or PYTHON_OBJECT
    if isinstance(source, gym.Env):
        env: Any = source
    elif factory := source or _find_factory(name):
        takes = inspect.signature(factory).parameters
        repeats = "action_repeat" in takes and "action_repeat" not in kwargs
        if repeats:
            kwargs["action_repeat"] = config.action_repeat
        if render and "render_mode" in takes:
            kwargs["render_mode"] = "rgb_array"
        env = source(**kwargs) if source else call_factory(name, kwargs, "env.id")
    else:
        env = _make_registered(name, config, kwargs, render)
    _require_env(env, f"env.id={config.id}")
    for wrapper, arguments in config.named_wrappers:
        env = call_factory(wrapper, arguments, "env.wrappers", env)
        _require_env(env, f"env.wrappers={wrapper}")
    _refuse_running_statistics(env)
    return env, repeats


def foreign_code(config: EnvConfig) -> dict[str, list[str]]:
    """Return, for each key, the code that it names and that is neither ours nor one of Gymnasium's wrappers."""
    env_id = config.id or ""
    ours = re.fullmatch(r"rl_tools\.(catch:Catch|suites\.\w+:make)", env_id)
    wrappers = [name for name, _ in config.named_wrappers if not _is_plain_wrapper(name)]
    return {"env.id": [env_id] if ":" in env_id and not ours else [], "env.wrappers": wrappers}


def _is_plain_wrapper(name: str) -> bool:
    module, _, wrapper = name.partition(":")
    return module == "gymnasium.wrappers" and wrapper.isalnum() and wrapper != "RecordVideo"  # That one writes files.


def _find_factory(name: str) -> Callable[..., Any] | None:
    """Return the factory `module:factory`, or None for a Gymnasium id, which may look the same if it has no version."""
    if not is_factory(name):
        return None
    try:
        return find_factory(name, "env.id")
    except UserError:
        if name.partition(":")[2] in {spec.name for spec in gym.registry.values()}:
            return None
        raise


def _make_registered(name: str, config: EnvConfig, kwargs: Mapping[str, Any], render: bool) -> Env:
    search_current_folder()
    # Gymnasium's checker is off because `Task` checks every step, and names the observation that is wrong.
    options: dict[str, Any] = {"disable_env_checker": True, **kwargs}
    if config.time_limit:
        options["max_episode_steps"] = -1
    try:
        if render:
            with suppress(TypeError, gym.error.Error):  # It cannot render. Any other fault is raised again below.
                return gym.make(name, **dict[str, Any](options, render_mode="rgb_array"))
        return gym.make(name, **options)
    except (gym.error.Error, ModuleNotFoundError) as error:
        hint = "; Atari games are in the preset atari100k" if name.startswith("ALE/") else ""
        raise UserError(f"env.id={name}: {error}{hint}") from error
    except TypeError as error:
        if "keyword argument" not in str(error) and "required" not in str(error):
            raise
        raise UserError(f"env.kwargs: {str(error).partition(' was raised')[0]}") from error


def _refuse_running_statistics(env: Env) -> None:
    while isinstance(env, gym.Wrapper):
        normalises = isinstance(env, gym.wrappers.NormalizeObservation | gym.wrappers.NormalizeReward)
        if normalises and getattr(env, "update_running_mean", False):
            why = "evaluation, a resume and an export would lack its statistics, and the agent copes with any scale"
            raise UserError(f"leave out the wrapper {type(env).__name__}: {why}")
        env = env.env


def _require_env(env: object, origin: str) -> None:
    if not isinstance(env, gym.Env):
        old = "; for an environment of the old gym, see shimmy" if hasattr(env, "step") else ""
        raise UserError(f"{origin} gives a {type(env).__name__}, not a gymnasium.Env{old}")
