"""Alternating between collecting and learning, so that updates follow the train ratio."""

import math
from collections.abc import Mapping
from typing import Any

from rl_tools.config import TrainConfig
from rl_tools.training.collector import Collector
from rl_tools.training.counters import Every
from trainkeel.errors import RunError, UserError
from trainkeel.ranks import Ranks


class Pace:
    """Counts actions and updates, and collects until an update is due. Every rank holds the same counts.

    Attributes:
        actions: The number of actions taken so far, on all ranks.
        due: The number of updates that those actions call for and that have not been made.
        unlogged: The summaries of the episodes that have ended since metrics were last logged.
        recent: The summaries of the last `eval.episodes` episodes.
        fault: The error of an environment on any rank. All other state is then as it was before the failed step.
    """

    def __init__(self, config: TrainConfig, collector: Collector, ranks: Ranks) -> None:
        self.config, self.collector, self.ranks = config, collector, ranks
        self.actions = self.due = 0
        self._every = Every(config.actions_per_update)
        self.unlogged: list[dict[str, float]] = []
        self.recent: list[dict[str, float]] = []
        self.fault: Exception | None = None
        self._upcoming = 0  # The number of actions that the next step will take, on all ranks.
        self._rows = 0  # The length of the shortest replay of any rank.

    @property
    def env_steps(self) -> int:
        return self.actions * self.config.env.action_repeat

    @property
    def ready(self) -> bool:
        """Whether an update can be made."""
        return self.due > 0 and self._rows >= self.config.first_rows

    @property
    def out_of_budget(self) -> bool:
        env = self.config.env
        return env.steps is not None and (self.actions + self._upcoming) * env.action_repeat > env.steps

    def collect(self) -> None:
        """Step the environments until an update is due, the budget is spent, or an environment fails."""
        if not self._rows:
            self._synchronise(0, [], None)
        while not (self.ready or self.out_of_budget or self.fault):
            taken = int(self.collector.running.sum())
            actions = self.collector.choose()
            try:
                ended = self.collector.step(actions)
            except (RunError, UserError) as error:
                self._synchronise(0, [], error)
            else:
                self._synchronise(taken, ended, None)
            if self._rows >= self.config.first_rows:
                self.due += self._every(self.actions)

    def _synchronise(self, taken: int, ended: list[dict[str, float]], fault: Exception | None) -> None:
        """Share this rank's new actions, ended episodes and error with all ranks, and update the counts."""
        ours = taken, ended, fault, int(self.collector.running.sum()), len(self.collector.replay)
        actions, episodes, faults, upcoming, rows = zip(*self.ranks.gather(ours), strict=True)
        self.actions += sum(actions)
        self._upcoming, self._rows = sum(upcoming), min(rows)
        self.fault = next(filter(None, faults), None)
        if new := [summary for summaries in episodes for summary in summaries]:
            self.unlogged = self.unlogged + new
            self.recent = (self.recent + new)[-self.config.eval.episodes :]

    def state_dict(self) -> dict[str, Any]:
        episodes = {"unlogged": self.unlogged, "recent": self.recent}
        return {"actions": self.actions, "due": self.due, "ratio": self._every.state_dict(), **episodes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.actions, self.due = state["actions"], state["due"]
        self.unlogged, self.recent = state["unlogged"], state["recent"]
        self._every.load_state_dict(state["ratio"])


def steps_to_spend_budget(config: TrainConfig, step: int, pace: Mapping[str, Any]) -> int:
    """Bound the updates needed to reach `env.steps`, for a run resumed at `step` with any train ratio."""
    left = (config.env.steps or 0) / config.env.action_repeat - pace["actions"]
    return math.ceil(step + pace["due"] + left / config.actions_per_update) + 1  # type: ignore[no-any-return]
