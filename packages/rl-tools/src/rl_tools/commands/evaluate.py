"""The `eval` command, and what it shares with `play` and `collect`."""

import dataclasses
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from rl_tools.config import EvalConfig, TrainConfig
from rl_tools.envs.making import EnvSource, with_source
from rl_tools.envs.pool import Pool
from rl_tools.evaluation.episodes import Summary, episode_seeds, play_episodes, score_episodes
from rl_tools.models.agent import Agent
from rl_tools.models.observations import Observations
from rl_tools.spaces.actions import Actions
from rl_tools.stored import Model, learned_without_environment, open_model
from trainkeel.commands import Weights
from trainkeel.config import Overrides, refuse_idle
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.notebook import as_table
from trainkeel.scopes import restores_settings
from trainkeel.seeding import derive_seed, seeded
from trainkeel.torch import command_runtime


@restores_settings
def evaluate(
    path: PathLike | Agent,
    *,
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    overrides: Overrides = (),
    env: EnvSource = None,
    allow_code: bool = False,
) -> dict[str, Any]:
    """Score a trained agent on `eval.episodes` episodes, with other seeds than those that chose the best checkpoint.

    Args:
        path: A run folder, a checkpoint, an export or an `Agent`.
        checkpoint: `best`, `last` or a step. If the run ranks no checkpoints, `best` is the last one.
        weights: `auto` or `raw`, which are the same here, because an agent has no EMA weights.
        overrides: Changes to the `eval.` and `env.` keys or to `run.device`, such as `["eval.seed=1"]`.
        env: An environment, or a function that makes one, to use instead of `env.id`.
        allow_code: Whether to import the environment and the wrappers that the run names.

    Returns:
        `mean_return`, `std_return`, `mean_length`, the means of `env.log_info`, the number of `episodes`, their
        `returns`, and the checkpoint's `step` and `env_steps`.

    Raises:
        UserError: If the environment does not fit the agent, or the run names code and `allow_code` is false.
        RunError: If an environment fails.
    """
    stored = open_model(path, checkpoint, weights, overrides, allow_code)
    config = stored.config
    with open_agent(stored, config.eval_instances, env) as (agent, pool):
        return as_table(results(stored, play_episodes(agent, pool, episode_seeds(config.eval, "test"), config.eval)))


@contextmanager
def open_agent(stored: Model, count: int, source: EnvSource, render: bool = False) -> Iterator[tuple[Agent, Pool]]:
    """Yield the stored agent and `count` environments, after checking that their spaces fit it."""
    stored.refuse_unnamed_code(["env.wrappers", "env.id"] if source is None else ["env.wrappers"])
    config = with_source(stored.config.env, source)
    agent = stored.agent().to(command_runtime(stored.config.run).device)
    seed = derive_seed(stored.config.eval.seed, "globals")  # An environment may draw from the global generators.
    with seeded(seed), closing(Pool(config, 1 if config.single else count, source, render)) as pool:
        observations = Observations(pool.info.observation_space, agent.config.model, config.image_size)
        actions = Actions(pool.info.action_space)
        found, known = ([(x.name, x.shape, x.dtype) for x in o.encoded] for o in (observations, agent.observations))
        if found != known:
            raise UserError(f"the agent {agent.observations}, but in env.id={config.id} an agent {observations}")
        if (actions.continuous, actions.classes) != (agent.actions.continuous, agent.actions.classes):
            raise UserError(f"the agent acts in {agent.actions.space}, but env.id={config.id} takes {actions.space}")
        if learned_without_environment(stored):
            # Its actions keep the units of its data, instead of being stretched to the bounds of this environment.
            if not agent.actions.lies_within(actions):
                advice = "train it with this env.id, whose spaces it then takes"
                raise UserError(
                    f"the agent acts in {agent.actions.space}, but env.id={config.id} takes {actions.space}; {advice}"
                )
            actions = agent.actions
        actions.masked = agent.actions.masked = agent.actions.masked and config.action_masks
        pool.connect(observations, actions)
        yield agent, pool


def results(stored: Model, summaries: list[Summary]) -> dict[str, Any]:
    """Return the scores of the episodes, and which checkpoint played them."""
    metadata = {"episodes": len(summaries), "step": stored.step, "env_steps": stored.env_steps}
    return score_episodes(summaries) | metadata | {"returns": [summary["score"] for summary in summaries]}


def episode_config(config: TrainConfig, named: set[str], episodes: int) -> EvalConfig:
    """Return the `eval` keys of a command that plays `episodes` episodes one by one, given the overridden keys."""
    if episodes < 1:
        raise UserError(f"--episodes (episodes=) must be at least 1, got {episodes}")
    unused = "eval.episodes", "eval.count", "env.count"
    refuse_idle(named, unused, "on episodes that are played one by one; set --episodes (episodes=)")
    return dataclasses.replace(config.eval, episodes=episodes)
