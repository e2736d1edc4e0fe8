"""The `collect` command."""

import inspect
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from gymnasium import Space

from rl_tools.commands.evaluate import episode_config, open_agent
from rl_tools.config import TrainConfig, train_config
from rl_tools.data.arrays import write_episodes
from rl_tools.data.episodes import Episode
from rl_tools.data.recording import Policy, play_and_record
from rl_tools.envs.making import EnvSource, with_source
from rl_tools.envs.pool import Pool
from rl_tools.evaluation.episodes import Summary, episode_seeds, score_episodes
from rl_tools.models.agent import Agent
from rl_tools.models.noise import TorchNoise
from rl_tools.spaces.actions import Actions
from rl_tools.spaces.masks import MASK, read_mask
from rl_tools.spaces.trees import SUPPORTED, leaves
from rl_tools.stored import CHANGEABLE, Model, open_model
from trainkeel.commands import Weights, find_factory, is_factory
from trainkeel.config import Overrides, Sources, as_list, named_keys
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output
from trainkeel.scopes import restores_settings
from trainkeel.seeding import derive_seed, seeded

log = logging.getLogger(__name__)
PolicyMaker = Callable[[int], Policy]  # From an episode's seed to the policy for that episode.


@restores_settings
def collect(
    path: PathLike | Agent | None = None,
    out: PathLike | None = None,
    *,
    policy: str | Callable[..., Any] | None = None,
    episodes: int = 10,
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    env: EnvSource = None,
    allow_code: bool = False,
) -> dict[str, Any]:
    """Play episodes with a trained agent or with your own policy, and write them to a file for `data.source`.

    Args:
        path: A run folder, a checkpoint, an export or an `Agent`. Leave it out to use `policy`.
        out: The .npz file to write. It must not exist.
        policy: A function from an observation to an action, its name as `module:function`, or `random`. A class is
            instantiated anew for each episode. A parameter named `action_mask` receives the environment's mask.
        episodes: The number of episodes to play.
        checkpoint: `best`, `last` or a step. If the run ranks no checkpoints, `best` is the last one.
        weights: `auto` or `raw`, which are the same here, because an agent has no EMA weights.
        preset: With `policy`, a preset whose `env.` keys describe the environment.
        config: With `policy`, YAML files or mappings that do so.
        overrides: Changes to the `eval.` and `env.` keys, such as `["env.id=MountainCar-v0", "eval.seed=1"]`.
        env: An environment, or a function that makes one, to use instead of `env.id`.
        allow_code: Whether to import the environment and the wrappers that the run names.

    Returns:
        The file's `path`, the number of `episodes`, their `returns`, and the scores that `evaluate` gives.

    Raises:
        UserError: If both or neither of `path` and `policy` are given, or an action does not fit its space.
        RunError: If an environment fails.
    """
    if (path is None) == (policy is None):
        raise UserError("name either a trained agent or a policy (--policy module:function, or --policy random)")
    if out is None:
        raise UserError("out= must name the .npz file to write")
    if path is None:
        assert policy is not None
        settings, inputs = _policy_config(preset, config, overrides, env), as_list(config)
        playing = _open_policy(policy, settings, env)
    elif preset or as_list(config):
        raise UserError("--preset and --config go with --policy; a trained agent has its own config")
    else:
        stored = open_model(path, checkpoint, weights, overrides, allow_code)
        settings, inputs = stored.config, stored.inputs
        playing = _open_trained(stored, env)
    out = check_output(out, ".npz", inputs=inputs)
    if out.is_file():
        raise UserError(f"{out} exists, and recorded episodes are never replaced; choose another --out")
    seeds = episode_seeds(episode_config(settings, named_keys(overrides), episodes), "collect")
    played: list[tuple[Episode, Summary]] = []
    with playing as (pool, make_policy):
        spaces = pool.info.observation_space, pool.info.action_space
        _refuse_other_spaces(spaces[0])
        limit = math.inf if pool.info.has_time_limit else settings.eval.max_actions
        try:
            for seed in seeds:
                played.append(play_and_record(pool, make_policy(seed), seed, limit))
        finally:
            # Episodes on a robot are costly, so an error or Ctrl-C keeps those that are complete.
            if played:
                write_episodes(out, [episode for episode, _ in played], spaces, settings.env.action_repeat)
            if 0 < len(played) < episodes:
                log.warning("the first %d of %d episodes are complete, and are in %s", len(played), episodes, out)
    summaries = [summary for _, summary in played]
    returns = [summary["score"] for summary in summaries]
    return score_episodes(summaries) | {"episodes": episodes, "returns": returns, "path": out}


def _policy_config(preset: str | None, config: Sources, overrides: Overrides, env: EnvSource) -> TrainConfig:
    named = named_keys(overrides)
    if idle := sorted(key for key in named if not key.startswith(CHANGEABLE)):
        raise UserError(f"{idle[0]} has no effect on collect; only the env. and eval. keys do")
    if not (preset or as_list(config) or env or "env.id" in named):
        raise UserError("name the policy's environment, such as env.id=MountainCar-v0")
    return train_config(preset, config, overrides)


@contextmanager
def _open_trained(stored: Model, source: EnvSource) -> Iterator[tuple[Pool, PolicyMaker]]:
    with open_agent(stored, 1, source) as (agent, pool):
        config = stored.config.eval

        def make_policy(seed: int) -> Policy:
            state, noise = None, TorchNoise(derive_seed(seed, "noise"), agent.device)

            def act(obs: Any, mask: Any) -> Any:
                nonlocal state
                how = {"greedy": config.greedy, "deterministic": config.deterministic}
                action, state = agent.act(
                    obs, state, noise=noise, action_mask=mask if agent.actions.masked else None, **how
                )
                return action

            return act

        yield pool, make_policy


@contextmanager
def _open_policy(
    policy: str | Callable[..., Any], config: TrainConfig, source: EnvSource
) -> Iterator[tuple[Pool, PolicyMaker]]:
    if isinstance(policy, str) and policy != "random":
        if not is_factory(policy):
            raise UserError(f"--policy {policy}: expected module:function, or random")
        policy = find_factory(policy, "--policy")
    # The user's policy and environment may draw from the global generators.
    with (
        seeded(derive_seed(config.eval.seed, "globals")),
        closing(Pool(with_source(config.env, source), 1, source)) as pool,
    ):
        actions = Actions(pool.info.action_space)
        if actions.classes and config.env.action_masks:
            first_seed = episode_seeds(config.eval, "collect")[0]
            actions.masked = pool.call({0: ("offers_masks", actions, first_seed)})[0]
        pool.connect(None, actions)

        def make_policy(seed: int) -> Policy:
            if isinstance(policy, str):
                return _random_policy(actions, seed)
            function: Any = policy() if inspect.isclass(policy) else policy
            takes_mask = inspect.signature(function).parameters.get(MASK)
            if takes_mask and actions.masked:
                return lambda obs, mask: function(obs, action_mask=mask)
            if takes_mask and takes_mask.default is takes_mask.empty:
                raise UserError(f"the policy takes {MASK}, but the environment's first reset gives none")
            return lambda obs, _: function(obs)

        yield pool, make_policy


def _random_policy(actions: Actions, seed: int) -> Policy:
    rng = np.random.default_rng(seed)

    def act(_: Any, mask: Any) -> Any:
        # Each choice takes its largest entry, which is then one of the allowed classes.
        action = rng.uniform(-1, 1, actions.width)
        if actions.masked:
            action[actions.continuous :][~read_mask(mask, actions)[0]] = -2
        return actions.for_env(action)

    return act


def _refuse_other_spaces(space: Space[Any]) -> None:
    for route, leaf in leaves(space):
        if not isinstance(leaf, SUPPORTED):
            name = "/".join(map(str, route)) or "itself"
            raise UserError(f"the observation {name} is a {type(leaf).__name__}, not numbers; drop it in a wrapper")
