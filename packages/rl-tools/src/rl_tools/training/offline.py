"""The trainer that learns from logged episodes alone."""

import dataclasses
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rl_tools.config import TrainConfig
from rl_tools.data.episodes import Source
from rl_tools.envs.making import EnvSource
from rl_tools.spaces.actions import Actions
from rl_tools.training.base import BaseTrainer, Share
from trainkeel.errors import UserError

log = logging.getLogger(__name__)


class OfflineTrainer(BaseTrainer):
    """Trains an agent without collecting. An environment, if the config names one, only scores it.

    Args:
        config: The settings of the run.
        source: The environment or its factory, if a Python call gave one instead of `env.id`.
        data: The logged episodes.
        earlier: The `info` of the checkpoint that the run continues from, if there is one.
    """

    def __init__(
        self, config: TrainConfig, source: EnvSource, data: Source, earlier: Mapping[str, Any] | None = None
    ) -> None:
        if config.env.id is None and config.run.best_metric == "eval/mean_return":
            config = dataclasses.replace(config, run=dataclasses.replace(config.run, best_metric=None))
        super().__init__(config, data)
        if config.env.single and self.runtime.size > 1:
            raise UserError(f"env.single has one environment, which {self.runtime.size} processes cannot share")
        with ExitStack() as on_error:
            on_error.callback(self.close)
            pool = None if config.env.id is None else self._open_eval_pool(source)
            spaces = (pool.info.observation_space, pool.info.action_space) if pool else data.spaces()
            has_masks = data.has_masks and config.env.action_masks and bool(Actions(spaces[1]).classes)
            self._build(spaces, has_masks if earlier is None else earlier.get("action_masks", False))
            if pool:
                pool.connect(self.agent.observations, self.agent.actions)
            on_error.pop_all()
        assert self.logged
        self.shares = [Share(self.logged.write_back, self.batch_size)]

    def prepare(self, folder: Path | None) -> None:
        log.info("the agent %s", self.agent.observations)
        super().prepare(folder)
        if self._eval_pool is None:
            log.info("no env.id is set, so the agent is not scored, and its last checkpoint counts as the best")
