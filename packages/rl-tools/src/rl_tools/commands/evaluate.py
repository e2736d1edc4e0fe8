"""`eval`, `play` and `record`: a stored agent in its environment."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import numpy as np

from rl_tools.envs.making import EnvSource, with_source
from rl_tools.envs.pool import Pool
from rl_tools.envs.task import Row
from rl_tools.evaluation.episodes import episode_seeds, play_episodes, score_episodes
from rl_tools.evaluation.video import check_video, frame_pixels, video_writer
from rl_tools.models.agent import Agent
from rl_tools.models.observations import Observations
from rl_tools.spaces.actions import Actions
from rl_tools.stored import CHANGEABLE, Stored
from trainkeel.commands import Weights
from trainkeel.config import Overrides, refuse_idle
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.seeding import derive_seed, seeded
from trainkeel.torch import Runtime

log = logging.getLogger(__name__)
MAX_RECORDED_BYTES = 2**31
ONE_BY_ONE = ("eval.episodes", "eval.count", "env.count")


def evaluate(
    path: PathLike,
    *,
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    overrides: Overrides = (),
    env: EnvSource = None,
    allow_code: bool = False,
) -> dict[str, Any]:
    """Play `eval.episodes` episodes, on other seeds than those that chose the best checkpoint.

    Args:
        env: Replaces `env.id`, as for `train`.
        allow_code: Import the environment and the wrappers that the run names.

    Returns:
        `mean_return`, `std_return`, `mean_length`, the means of `env.log_info`, each episode's `returns`, and the
        checkpoint's `step` and `env_steps`.
    """
    stored = Stored(path, checkpoint, weights, overrides, CHANGEABLE, allow_code)
    config = stored.config
    with _session(stored, config.eval_instances, env) as (agent, pool):
        return _results(stored, play_episodes(agent, pool, episode_seeds(config.eval, "test"), config.eval))


def play(
    path: PathLike,
    video: PathLike | None = None,
    *,
    episodes: int = 1,
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    overrides: Overrides = (),
    env: EnvSource = None,
    allow_code: bool = False,
) -> dict[str, Any]:
    """Play episodes one after another, and film them into a .gif or an .mp4. The rest is as for `evaluate`."""
    if episodes < 1:
        raise UserError(f"--episodes must be at least 1, got {episodes}")
    stored = Stored(path, checkpoint, weights, overrides, CHANGEABLE, allow_code)
    video = None if video is None else check_video(video, stored.inputs)
    refuse_idle(stored.named, ONE_BY_ONE, "on episodes that are played one by one; set --episodes (episodes=)")
    config = dataclasses.replace(stored.config.eval, episodes=episodes)
    with (
        _session(stored, 1, env, render=video is not None) as (agent, pool),
        video_writer(video, pool.about.fps) if video else nullcontext() as write,
    ):
        watch = _camera(agent, pool, write) if write else None
        summaries = play_episodes(agent, pool, episode_seeds(config, "test"), config, watch)
    return _results(stored, summaries) | ({"path": video} if video else {})


def record(
    path: PathLike,
    *,
    episodes: int = 1,
    image_size: int | tuple[int, int] | None = None,
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    overrides: Overrides = (),
    env: EnvSource = None,
    allow_code: bool = False,
) -> dict[str, Any]:
    """As `play`, but return the frames as `images`, uint8 [N, H, W, 3], with each one's `episode`, [N].

    Args:
        image_size: A side, or height and width, to resize the frames to.
    """
    size = (image_size, image_size) if isinstance(image_size, int) else image_size
    if episodes < 1 or (size is not None and (len(size) != 2 or min(size) < 1)):
        raise UserError(f"episodes and each side of image_size must be at least 1, got {episodes} and {image_size}")
    stored = Stored(path, checkpoint, weights, overrides, CHANGEABLE, allow_code)
    refuse_idle(stored.named, ONE_BY_ONE, "on episodes that are played one by one; set --episodes (episodes=)")
    config = dataclasses.replace(stored.config.eval, episodes=episodes)
    images, starts = [], []

    def keep(frame: Any) -> None:
        images.append(frame_pixels(frame, size))
        if len(images) * images[0].nbytes > MAX_RECORDED_BYTES:
            raise UserError(f"the frames pass the limit of {MAX_RECORDED_BYTES:,} bytes; lower episodes or image_size")

    with _session(stored, 1, env, render=True) as (agent, pool):
        film = _camera(agent, pool, keep)

        def watch(row: Row) -> None:
            starts.append(bool(row["is_first"]))
            film(row)

        summaries = play_episodes(agent, pool, episode_seeds(config, "test"), config, watch)
    return _results(stored, summaries) | {"images": np.stack(images), "episode": np.cumsum(starts) - 1}


@contextmanager
def _session(stored: Stored, count: int, source: EnvSource, render: bool = False) -> Iterator[tuple[Agent, Pool]]:
    stored.refuse_unnamed_code(["env.wrappers"] + ["env.id"] * (source is None))
    config, agent = with_source(stored.config.env, source), stored.agent().to(Runtime(stored.config.run).device)
    # An environment may draw from the global generators.
    seed, count = derive_seed(stored.config.eval.seed, "globals"), 1 if config.single else count
    with seeded(seed), closing(Pool(config, count, source, render)) as pool:
        observations = Observations(pool.about.observation_space, agent.config.model, config.image_size)
        actions = Actions(pool.about.action_space)
        there, known = ([(x.name, x.shape, x.dtype) for x in o.encoded] for o in (observations, agent.observations))
        if there != known:
            raise UserError(f"the agent {agent.observations}, but in env.id={config.id} one {observations}")
        if (actions.continuous, actions.classes) != (agent.actions.continuous, agent.actions.classes):
            raise UserError(f"the agent acts in {agent.actions.space}, but env.id={config.id} in {actions.space}")
        pool.connect(observations, actions)
        yield agent, pool


def _camera(agent: Agent, pool: Pool, write: Callable[[Any], None]) -> Callable[[Row], None]:
    """Films what the environment renders, or else what the agent sees."""
    cameras = [x.name for x in agent.observations.inputs if x.is_pixels]
    warned = False

    def watch(row: Row) -> None:
        nonlocal warned
        frame = pool.call({0: ("frame",)})[0]
        if frame is None and not cameras:
            raise UserError(f"env.id={pool.config.id} has no render_mode rgb_array and no camera: nothing to film")
        frame = np.asarray(row[cameras[0]] if frame is None else frame)
        if not warned and frame.dtype != np.uint8 and not (frame.min() >= 0 and frame.max() <= 255):
            warned = True
            log.warning("render() gives values from %g to %g, which are clipped to 0...255", frame.min(), frame.max())
        write(frame)

    return watch


def _results(stored: Stored, summaries: list[dict[str, float]]) -> dict[str, Any]:
    about = {"episodes": len(summaries), "step": stored.checkpoint.step, "env_steps": stored.env_steps}
    return score_episodes(summaries) | about | {"returns": [summary["score"] for summary in summaries]}
