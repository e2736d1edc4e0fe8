"""The `play` command, and `record`, which returns the frames instead of writing them."""

from contextlib import nullcontext
from typing import Any

import numpy as np

from rl_tools.commands.evaluate import episode_config, open_agent, results
from rl_tools.envs.making import EnvSource
from rl_tools.envs.task import Row
from rl_tools.evaluation.episodes import episode_seeds, play_episodes
from rl_tools.evaluation.video import Camera, check_video, enlarged, frame_pixels, video_writer
from rl_tools.models.agent import Agent
from rl_tools.stored import open_model
from trainkeel.commands import Weights
from trainkeel.config import Overrides
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.scopes import restores_settings

MAX_RECORDED_BYTES = 2**31


@restores_settings
def play(
    path: PathLike | Agent,
    video: PathLike | None = None,
    *,
    episodes: int = 1,
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    overrides: Overrides = (),
    env: EnvSource = None,
    allow_code: bool = False,
) -> dict[str, Any]:
    """Play episodes one after another, and optionally write a video of them.

    Args:
        path: A run folder, a checkpoint, an export or an `Agent`.
        video: The .gif or .mp4 file to write. An .mp4 needs the extra `video`.
        episodes: The number of episodes to play.
        checkpoint: `best`, `last` or a step. If the run ranks no checkpoints, `best` is the last one.
        weights: `auto` or `raw`, which are the same here, because an agent has no EMA weights.
        overrides: Changes to the `eval.` and `env.` keys or to `run.device`, such as `["eval.seed=1"]`.
        env: An environment, or a function that makes one, to use instead of `env.id`.
        allow_code: Whether to import the environment and the wrappers that the run names.

    Returns:
        The scores that `evaluate` returns, and the video's `path` if one was written.

    Raises:
        UserError: As for `evaluate`, or if the environment neither renders nor has a camera to film.
        RunError: If an environment fails.
    """
    stored = open_model(path, checkpoint, weights, overrides, allow_code)
    video = None if video is None else check_video(video, stored.inputs)
    config = episode_config(stored.config, stored.named, episodes)
    with (
        open_agent(stored, 1, env, render=video is not None) as (agent, pool),
        video_writer(video, pool.info.fps) if video else nullcontext() as write,
    ):
        camera = Camera(agent, pool)
        watch = (lambda row: write(enlarged(camera.frame(row)))) if write else None
        summaries = play_episodes(agent, pool, episode_seeds(config, "test"), config, watch)
    return results(stored, summaries) | ({"path": video} if video else {})


@restores_settings
def record(
    path: PathLike | Agent,
    *,
    episodes: int = 1,
    image_size: int | tuple[int, int] | None = None,
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    overrides: Overrides = (),
    env: EnvSource = None,
    allow_code: bool = False,
) -> dict[str, Any]:
    """Play episodes one after another, and return their frames.

    Args:
        path: A run folder, a checkpoint, an export or an `Agent`.
        episodes: The number of episodes to play.
        image_size: The side, or the height and width, to which the frames are resized.
        checkpoint: `best`, `last` or a step. If the run ranks no checkpoints, `best` is the last one.
        weights: `auto` or `raw`, which are the same here, because an agent has no EMA weights.
        overrides: Changes to the `eval.` and `env.` keys or to `run.device`, such as `["eval.seed=1"]`.
        env: An environment, or a function that makes one, to use instead of `env.id`.
        allow_code: Whether to import the environment and the wrappers that the run names.

    Returns:
        The scores that `evaluate` returns, the frames as `images`, uint8 [N, H, W, 3], and the number of each
        frame's `episode`, [N].

    Raises:
        UserError: As for `play`, or if the frames would take more than 2 GiB.
        RunError: If an environment fails.
    """
    size = (image_size, image_size) if isinstance(image_size, int) else image_size
    if size is not None and (len(size) != 2 or min(size) < 1):
        raise UserError(f"image_size must be one or two sides of at least 1, got {image_size}")
    stored = open_model(path, checkpoint, weights, overrides, allow_code)
    config = episode_config(stored.config, stored.named, episodes)
    images, starts = [], []

    def keep(row: Row) -> None:
        starts.append(bool(row["is_first"]))
        images.append(frame_pixels(camera.frame(row), size))
        if len(images) * images[0].nbytes > MAX_RECORDED_BYTES:
            raise UserError(f"the frames pass the limit of {MAX_RECORDED_BYTES:,} bytes; lower episodes or image_size")

    with open_agent(stored, 1, env, render=True) as (agent, pool):
        camera = Camera(agent, pool)
        summaries = play_episodes(agent, pool, episode_seeds(config, "test"), config, keep)
    return results(stored, summaries) | {"images": np.stack(images), "episode": np.cumsum(starts) - 1}
